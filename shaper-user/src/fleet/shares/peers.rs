//! The other nodes, as their last reports describe them. One that goes silent stays, since its
//! kernel may still be passing its part.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::message::{Limit, Report, Stake, Stamp};

/// A loan that has taken so much longer than the quickest heartbeat is void.
pub const LATE: Duration = Duration::from_millis(500);
/// How long the news that a node has left is passed on.
const FAREWELL: Duration = Duration::from_hours(24);

#[derive(Default)]
pub struct Peers(BTreeMap<Arc<str>, Peer>);

struct Peer {
    report: Arc<Report>,
    noted_at: Duration,
    /// There is none unless the report has come from the node itself.
    clock: Option<PeerClock>,
}

/// A peer's stamps minus our clock, in milliseconds. The largest shows the quickest way here.
#[derive(Clone, Copy)]
struct PeerClock {
    best: i64,
    last: i64,
}

/// What the other nodes have in one limit.
#[derive(Clone, Debug, Default)]
pub struct Census {
    pub nodes: usize,
    /// Those that make room for others. The rest keep `reserved`.
    pub active: usize,
    pub reserved: f64,
    pub silent: Vec<Arc<str>>,
    /// The lowest and the highest rate in their policies, and whose those are.
    pub extremes: Option<[(f64, Arc<str>); 2]>,
    /// One that counts the pool in the other unit, and so has a limit of its own.
    pub in_other_unit: Option<Arc<str>>,
    /// The most nodes that any of them knows.
    pub most_known: usize,
}

impl Peers {
    pub fn restore(reports: Vec<Arc<Report>>, now: Duration) -> Self {
        let peer = |report: Arc<Report>| {
            (report.node.clone(), Peer { report, noted_at: now, clock: None })
        };
        Self(reports.into_iter().map(peer).collect())
    }

    pub fn reports(&self) -> impl Iterator<Item = &Arc<Report>> {
        self.0.values().map(|peer| &peer.report)
    }

    /// Keeps a report unless a later one is known.
    pub fn note(&mut self, report: Arc<Report>, is_first_hand: bool, now: Duration) {
        let known = self.0.get(&report.node);
        // Or the news of a departure would go round for ever.
        let is_idle_news = known.is_none() && report.stakes.is_empty();
        if is_idle_news || known.is_some_and(|known| known.report.stamp >= report.stamp) {
            return;
        }
        let lead = lead_of(report.stamp, now);
        let earlier = known.filter(|known| known.report.stamp.run == report.stamp.run);
        let best =
            earlier.and_then(|it| Some((it.clock?, it.noted_at))).map_or(lead, |(clock, at)| {
                // Clocks drift, and a guest may be paused. A backlog comes all at once, and proves neither.
                let is_steady =
                    now - at > LATE / 4 && lead.abs_diff(clock.last) < LATE.as_millis() as u64 / 4;
                if is_steady { lead } else { lead.max(clock.best) }
            });
        let clock = is_first_hand.then_some(PeerClock { best, last: lead });
        self.0.insert(report.node.clone(), Peer { report, noted_at: now, clock });
    }

    /// Takes a silent node to have left.
    pub fn forget(&mut self, node: &str, now: Duration) {
        if let Some(Peer { report, .. }) = self.0.get(node).filter(|peer| peer.is_silent(now)) {
            let stamp = Stamp { ms: report.stamp.ms + 1, ..report.stamp };
            let farewell = Report { node: node.into(), stamp, period_ms: 0, stakes: Vec::new() };
            self.note(farewell.into(), false, now);
        }
    }

    /// Whether a message of a node that shares `limit` has come promptly.
    pub fn is_fresh(&self, node: &str, limit: &Limit, stamp: Stamp, now: Duration) -> bool {
        self.0.get(node).is_some_and(|Peer { report, clock, .. }| {
            report.stamp.run == stamp.run
                && report.stake_in(limit).is_some()
                && clock.is_some_and(|it| {
                    it.best.abs_diff(lead_of(stamp, now)) < LATE.as_millis() as u64
                })
        })
    }

    /// The reports that a newcomer would not hear from their own nodes.
    pub fn silent(&mut self, now: Duration) -> Vec<Arc<Report>> {
        self.0.retain(|_, peer| !peer.report.stakes.is_empty() || now - peer.noted_at < FAREWELL);
        self.0.values().filter(|peer| peer.is_silent(now)).map(|peer| peer.report.clone()).collect()
    }

    /// `written_rate` is what this node's policy has.
    pub fn census(&self, limit: &Limit, written_rate: f64, now: Duration) -> Census {
        let mut silent_stakes = Vec::new();
        let (mut census, twin) =
            (Census::default(), Limit { in_packets: !limit.in_packets, ..limit.clone() });
        for (node, peer) in &self.0 {
            let Some(stake) = peer.report.stake_in(limit) else {
                if peer.report.stake_in(&twin).is_some() {
                    census.in_other_unit = Some(node.clone());
                }
                continue;
            };
            census.nodes += 1;
            if peer.is_silent(now) {
                census.silent.push(node.clone());
                silent_stakes.push(stake);
            } else {
                census.most_known = census.most_known.max(stake.nodes);
                match stake.is_listening {
                    true => census.reserved += stake.claim,
                    false => census.active += 1,
                }
            }
            let own = || (stake.rate, node.clone());
            let [lowest, highest] = census.extremes.get_or_insert_with(|| [own(), own()]);
            if stake.rate < lowest.0 {
                *lowest = own();
            } else if stake.rate > highest.0 {
                *highest = own();
            }
        }
        let rate = census.lowest_rate(written_rate);
        census.reserved += silent_stakes.into_iter().map(|it| kept_for(it, rate)).sum::<f64>();
        census
    }
}

impl Census {
    pub fn lowest_rate(&self, written_rate: f64) -> f64 {
        self.extremes.as_ref().map_or(written_rate, |[(lowest, _), _]| written_rate.min(*lowest))
    }
}

/// What a silent node has of `rate`. If that has been lowered since its last report, its claim
/// shrinks in step. The claim may have been of a lower rate than its own policy has, so it keeps an
/// equal part at least.
fn kept_for(stake: &Stake, rate: f64) -> f64 {
    stake.claim.min((stake.claim * rate / stake.rate).max(rate / stake.nodes as f64))
}

impl Peer {
    fn is_silent(&self, now: Duration) -> bool {
        self.clock.is_none() || now - self.noted_at > self.report.patience()
    }
}

fn lead_of(stamp: Stamp, now: Duration) -> i64 {
    stamp.ms as i64 - now.as_millis() as i64
}
