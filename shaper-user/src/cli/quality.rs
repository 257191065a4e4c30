//! Round trips, resends and adaptive rates, as text. What has no samples is a dash.

use shaper_engine::{
    quality::End,
    report::quality::{AdaptiveRate, Retransmits, Tcp},
    text::{grouped, milliseconds},
};

use super::output::Table;

pub const HEADINGS: [&str; 3] = [">NEAR", ">FAR", ">RESENT"];

/// The two medians, and the share that was resent.
pub fn cells(tcp: &Tcp) -> [String; 3] {
    let [near, far] =
        End::BOTH.map(|end| tcp.rtt.at(end).map_or("-".into(), |it| milliseconds(it.p50_ms)));
    [near, far, percent(tcp.resent())]
}

pub fn percent(share: Option<f64>) -> String {
    share.map_or("-".into(), |it| format!("{:.1}%", 100.0 * it))
}

/// The tables of `show`, as far as there are samples.
pub fn tables(tcp: &Tcp) -> impl Iterator<Item = String> {
    let round_trips = Vec::from_iter(End::BOTH.into_iter().filter_map(|end| {
        let it = tcp.rtt.at(end)?;
        Some([end.name().into(), milliseconds(it.p50_ms), milliseconds(it.p95_ms)])
    }));
    let resends = Vec::from_iter(tcp.each_way().map(|(direction, it)| {
        let Retransmits { share, by_shaper, lost_near, lost_far, reordered, .. } = it;
        let shares = [share, by_shaper, lost_near, lost_far, reordered].map(|it| percent(Some(it)));
        [direction.into()].into_iter().chain(shares)
    }));
    let of_resends = ["TCP", ">RESENT", ">BY SHAPER", ">LOST NEAR", ">LOST FAR", ">REORDERED"];
    let tables = [
        (!round_trips.is_empty())
            .then(|| Table::of(["ROUND TRIP", ">MEDIAN", ">P95"], round_trips)),
        (!resends.is_empty()).then(|| Table::of(of_resends, resends)),
    ];
    tables.into_iter().flatten()
}

/// A line for each, the lowered ones first. Of hundreds it lists only some.
pub fn adaptive_notes(rates: &[AdaptiveRate]) -> Vec<String> {
    const MOST: usize = 20;
    let mut sorted = Vec::from_iter(rates);
    sorted.sort_by_key(|it| !it.is_lowered());
    let more = rates.len().checked_sub(MOST).filter(|it| *it > 0);
    let more = more
        .map(|it| format!("and {} more adaptive rates, which --json lists", grouped(it as u64)));
    sorted.into_iter().take(MOST).map(ToString::to_string).chain(more).collect()
}
