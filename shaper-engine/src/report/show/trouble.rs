//! Which part of the path is slow, for traffic that no limit holds back.

use shaper_common::abi::time::Ticks;

use super::cause::Cause;
use crate::{
    quality::{End, Monitor, Recent},
    view::View,
};

/// By end: the median round trip, in milliseconds, from which a connection feels slow.
const SLOW_MS: [f64; 2] = [60.0, 100.0];
/// The same for the part of it that is spent in a queue. A short one counts only if a sender has more
/// to send and no limit holds it back, since something then has to.
const QUEUE_MS: f64 = 20.0;
const SHORT_QUEUE_MS: f64 = 6.0;
/// The share of segments whose loss slows TCP down, and the fewest that are no accident.
const LOSSY: f64 = 0.01;
const FEWEST_LOST: u64 = 3;
/// The share of a pool's active members that have to be slow for its link to get the blame.
const NEARLY_ALL: f64 = 0.8;

/// From 1 on, that end slows the traffic down.
fn severity(recent: &Recent, end: End) -> f64 {
    let at = end as usize;
    let median = recent.quality.round_trips[at].map_or(0.0, |it| f64::from(it.p50_us) / 1e3);
    let losses = recent.quality.segments.iter();
    let loss =
        losses.filter(|it| it.lost[at] >= FEWEST_LOST).map(|it| it.lost[at] as f64 / it.all as f64);
    // A queue stands only at the bottleneck, so it says more than a long way does.
    let queue = recent.queues[at].map_or(0.0, |it| {
        // A sender such as BBR fills it only now and then.
        let [median, p95] = [it.p50_us, it.p95_us].map(|it| f64::from(it) / 1e3);
        let (queue, least) =
            if recent.is_bulk { (median + p95 / 4.0, SHORT_QUEUE_MS) } else { (median, QUEUE_MS) };
        if queue >= least { 1.0 + 2.0 * queue / QUEUE_MS } else { 0.0 }
    });
    loss.map(|it| it / LOSSY).fold(queue.max(median / SLOW_MS[at]), f64::max)
}

pub fn slow_end(recent: &Recent) -> Option<End> {
    let [near, far] = End::BOTH.map(|end| severity(recent, end));
    (recent.is_live && near.max(far) >= 1.0).then_some(if near >= far {
        End::Near
    } else {
        End::Far
    })
}

/// For one whose near side is slow, and that lies in `pool`. It finds the lowest pool that holds all
/// who are slow with it, if hardly anybody there is not.
pub fn near_cause(view: &View, monitor: &Monitor, pool: Option<usize>, now: Ticks) -> Cause {
    let (tree, policy) = (view.tree(), &view.policy);
    // By pool: its active members, and those of them that are slow.
    let mut counts = vec![[0, 0]; policy.pools.len()];
    for (entry, _) in view.entries().filter(|_| pool.is_some()) {
        let recent = monitor.recent(entry.id, now);
        if recent.is_live && recent.quality.round_trips[End::Near as usize].is_some() {
            let is_slow = severity(&Recent { is_bulk: false, ..recent }, End::Near) >= 1.0;
            for above in policy.pool_of(entry.config).into_iter().flat_map(|it| tree.lineage(it)) {
                counts[above] = [counts[above][0] + 1, counts[above][1] + u32::from(is_slow)];
            }
        }
    }
    let is_all_slow =
        |it: &usize| f64::from(counts[*it][1]) >= NEARLY_ALL * f64::from(counts[*it][0]);
    let lineage = pool.into_iter().flat_map(|it| tree.lineage(it)).take_while(is_all_slow);
    let culprit =
        lineage.filter(|it| counts[*it][1] > 1).min_by_key(|it| u32::MAX - counts[*it][1]);
    culprit.map_or(Cause::NearSide, |it| Cause::Link(policy.pools[it].name.clone()))
}
