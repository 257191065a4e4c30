//! The pictures of the manual, as SVG.

use std::fmt::Write;

const COLOURS: [&str; 4] = ["#0072b2", "#d55e00", "#009e73", "#999999"];

pub fn goodput(curves: &[(&str, Vec<f64>)]) -> String {
    let y = |percent: f64| 290.0 - percent.min(210.0) * 1.2;
    let mut svg = String::from(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 330" font-family="sans-serif" font-size="13">
<rect width="640" height="330" fill="white"/><text x="50" y="22">Goodput of one CUBIC flow under a limit of 100 Mbit/s, in each second</text>"##,
    );
    for percent in [0, 50, 100, 150, 200] {
        let y = y(percent.into());
        writeln!(svg, r##"<path d="M50 {y}H540" stroke="#ddd"/><text x="45" y="{y}" dy="4" text-anchor="end">{percent}%</text>"##).unwrap();
    }
    (0..8).for_each(|second| {
        writeln!(
            svg,
            r#"<text x="{}" y="312" text-anchor="middle">{} s</text>"#,
            50 + 70 * second,
            second + 1
        )
        .unwrap()
    });
    for (index, ((name, seconds), colour)) in curves.iter().zip(COLOURS).enumerate() {
        let points = Vec::from_iter(
            (0..8)
                .zip(seconds)
                .map(|(second, share)| format!("{},{:.1}", 50 + 70 * second, y(*share))),
        )
        .join(" ");
        writeln!(
            svg,
            r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>"#
        )
        .unwrap();
        writeln!(svg, r#"<text x="560" y="{}" fill="{colour}">{name}</text>"#, 60 + 20 * index)
            .unwrap();
    }
    svg + "</svg>\n"
}

/// A bar for each limiter, divided as it has divided `total` Mbit/s among the senders of `mix`.
pub fn shares(total: f64, bars: &[(&str, Vec<f64>)]) -> String {
    const SENDERS: [&str; 4] = ["1 TCP stream", "8 TCP streams", "1 BBR stream", "UDP blast"];
    let height = 80 + 40 * bars.len();
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 {height}" font-family="sans-serif" font-size="13">
<rect width="640" height="{height}" fill="white"/><text x="90" y="22">Mbit/s that four subscribers get of one link of {total} Mbit/s</text>
"##
    );
    for (index, (sender, colour)) in SENDERS.iter().zip(COLOURS).enumerate() {
        let (x, y) = (90 + 130 * index, height - 15);
        writeln!(svg, r#"<text x="{x}" y="{y}" fill="{colour}">■ {sender}</text>"#).unwrap();
    }
    for (row, (name, received)) in bars.iter().enumerate() {
        let (mut x, y) = (90.0, 40 + 40 * row);
        writeln!(svg, r#"<text x="80" y="{y}" dy="20" text-anchor="end">{name}</text>"#).unwrap();
        for (mbit, colour) in received.iter().zip(COLOURS) {
            let width = 520.0 * mbit / total;
            writeln!(svg, r#"<rect x="{x:.1}" y="{y}" width="{width:.1}" height="30" fill="{colour}" stroke="white"/>"#).unwrap();
            if width > 22.0 {
                let middle = x + width / 2.0;
                writeln!(svg, r#"<text x="{middle:.1}" y="{y}" dy="20" text-anchor="middle" fill="white">{mbit:.1}</text>"#).unwrap();
            }
            x += width;
        }
    }
    svg + "</svg>\n"
}
