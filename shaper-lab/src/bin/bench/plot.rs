//! Goodput over time, as SVG.

use std::fmt::Write;

pub fn plot(curves: &[(&str, Vec<f64>)]) -> String {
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
    for (index, ((name, seconds), colour)) in
        curves.iter().zip(["#0072b2", "#d55e00", "#009e73", "#999999"]).enumerate()
    {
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
