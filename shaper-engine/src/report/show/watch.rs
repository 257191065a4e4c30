//! Watches the counters and the queues of one subject for an interval.

use std::{thread, time::Instant};

use shaper_common::abi::{bucket::Bucket, side::Side, time::Ticks};
use shaper_policy::{
    PolicyEntry,
    model::{subject::Subject, tree::Tree},
};

use super::cause::Waits;
use crate::{
    clock::{now, seconds},
    report::{
        flows::Owners,
        tree::{Baseline, Listing, PoolTree},
    },
    view::{View, count::Counts},
};

const LOOKS: u32 = 20;

pub struct Watch {
    pub tree: PoolTree,
    /// What each side has counted during the interval. For a pool, it is the sum over all rules and
    /// subscribers below it.
    pub growth: [Counts; 2],
    pub waits: [Waits; 2],
    /// The share of the looks in which its own bucket was not empty, and the same for each pool
    /// from its own up. Unlike a rate, this does not depend on where the interval cuts a burst.
    pub busy: [f64; 2],
    pub busy_pools: Vec<(usize, [f64; 2])>,
}

/// Whether an entry lies below a pool.
pub fn membership(view: &View, top: usize) -> impl Fn(PolicyEntry) -> bool {
    let policy = &view.policy;
    let pools = 0..policy.pools.len();
    let is_below = Vec::from_iter(pools.map(|pool| policy.lineage(pool).any(|it| it == top)));
    move |entry| policy.pool_of(entry.config).is_some_and(|pool| is_below[pool])
}

impl Watch {
    pub fn keep(view: &View, subject: Subject, top: usize, until: Instant) -> Self {
        let (members, listed) = match subject {
            Subject::Entry(entry, _) => {
                (Vec::from_iter(view.entry(entry.id).map(|it| it.1)), Listing::Nothing)
            }
            Subject::Pool(pool) => {
                let is_member = membership(view, pool);
                let members = view.entries().filter(|it| is_member(it.0)).map(|it| it.1);
                (members.collect(), Listing::Pool(view.policy.pools[pool].name.clone()))
            }
        };
        let counts = |side| {
            let mut sum = Counts::default();
            members.iter().for_each(|member| sum += view.counts(*member, side));
            sum
        };
        let pools = view.tree();
        let (baseline, before) = (Baseline::read(view, listed, now()), Side::BOTH.map(counts));
        let mut waits = [Waits::default(); 2];
        let (own_bucket, pool) = match subject {
            Subject::Entry(entry, _) => (members.first(), view.policy.pool_of(entry.config)),
            Subject::Pool(pool) => (None, Some(pool)),
        };
        let lineage = pool.into_iter().flat_map(|it| pools.lineage(it));
        let (mut busy, mut busy_pools) =
            ([0.0; 2], Vec::from_iter(lineage.map(|it| (it, [0.0; 2]))));
        let look = |bucket: &Bucket| f64::from(bucket.level(now()) > 0) / f64::from(LOOKS);
        for left in (1..=LOOKS).rev() {
            thread::sleep(until.saturating_duration_since(Instant::now()) / left);
            for (side, mean) in Side::BOTH.into_iter().zip(&mut waits) {
                let (now, ends) = (now(), queues(view, subject, pools, side));
                let [own, above] =
                    ends.map(|end| seconds(end.saturating_sub(now)) / f64::from(LOOKS));
                *mean = Waits { own: mean.own + own, above: mean.above + above };
                busy[side] += own_bucket.map_or(0.0, |it| look(&view.state(*it, side).bucket));
                for (pool, busy) in &mut busy_pools {
                    busy[side] += look(&view.pool_state(*pool, side).bucket);
                }
            }
        }
        let growth = Side::BOTH.map(|side| counts(side).since(&before[side]));
        if let Subject::Entry(entry, _) = subject
            && entry.config.delays()
            && !entry.config.scope.parts.is_empty()
        {
            longest_queues_of_keys(view, entry, &mut waits);
        }
        Self { tree: baseline.compare(view, top, now()), growth, waits, busy, busy_pools }
    }
}

/// When its own queue will be empty, and when it will have had its turn in the pools above.
fn queues(view: &View, subject: Subject, pools: &Tree, side: Side) -> [Ticks; 2] {
    let in_line = |pool: usize| {
        let end = view.pool_state(pool, side).bucket.last_departure();
        if pools.0[pool].is_queue { end } else { 0 }
    };
    match subject {
        Subject::Pool(pool) => {
            let has_to_wait = pools.0[pool].parent.is_some_and(|it| pools.0[it].is_queue);
            let turn = view.pool_state(pool, side).node.empty_at.get();
            [in_line(pool), if has_to_wait { turn } else { 0 }]
        }
        Subject::Entry(entry, _) if entry.config.delays() => {
            let (_, compiled) = view.entry(entry.id).expect("it is in this policy");
            let state = view.state(compiled, side);
            let path =
                view.policy.pool_of(entry.config).into_iter().flat_map(|pool| pools.lineage(pool));
            // In a fair pool it waits only for its own packets, and in any other for all.
            let unfair = path.filter(|pool| !view.policy.pools[*pool].is_fair()).map(in_line);
            [state.bucket.last_departure(), unfair.fold(state.node.empty_at.get(), Ticks::max)]
        }
        Subject::Entry(..) => [0; 2],
    }
}

/// Finds the longest queue among a rule's keys. It looks only once, since a scan of the flow table
/// is slow.
fn longest_queues_of_keys(view: &View, entry: PolicyEntry, waits: &mut [Waits; 2]) {
    let (owners, now) = (Owners::new(view, |it| it.id == entry.id), now());
    let slots = view.flow_slots();
    for (bucket, label) in slots.filter(|(bucket, _)| bucket.last_departure() > now) {
        if let Some(owned) = owners.identify(bucket, label) {
            let wait = &mut waits[owned.side].own;
            *wait = wait.max(seconds(bucket.last_departure().saturating_sub(now)));
        }
    }
}

#[cfg(test)]
mod tests {
    use shaper_common::{
        abi::key::{Field, family},
        parse::Packet,
    };
    use shaper_policy::fixtures::policy;

    use super::*;
    use crate::{
        clock::moment,
        report::show::{cause, cause::Cause},
        view::machines::InProcess,
    };

    #[test]
    fn with_no_drops_the_longer_queue_is_the_cause() {
        let (slow, fast) = ("1pps", "100kpps");
        for (own, pool, expected) in
            [(slow, fast, Cause::OwnRate), (fast, slow, Cause::Pool("p".into()))]
        {
            let policy = policy(&format!(
                "[[pool]]\nname = 'p'\nrate = '{pool}'\ncapacity = '20min'
                [[rule]]\nname = 'a'\nper = 'all'\naction = 'delay'\nearly_drop = false
                rate = '{own}'\ncapacity = '20min'\npool = 'p'"
            ));
            let view = View::offline(policy.into(), vec![(1, "eth0".into())], moment()).unwrap();
            let (machine, (entry, compiled)) =
                (InProcess::replay(&view, 1), view.entries().next().unwrap());
            machine.now.set(now());
            let mut packet = Packet { bytes: 100, segments: 1, ..Packet::default() };
            packet.key.mark(Field::INTERFACE, 1);
            packet.key.mark(Field::FAMILY, family::V4);
            assert!(
                (0..100)
                    .all(|_| machine.decide(&mut packet.clone(), &mut Default::default()).passes())
            );

            let Watch { tree, waits: [waits, _], .. } =
                Watch::keep(&view, Subject::Entry(entry, None), 0, Instant::now());
            let growth = view.counts(compiled, Side::In);
            assert!((10.0..=100.0).contains(&waits.own.max(waits.above)));
            let path = [&tree.pools[0].directions[0]];
            assert_eq!(cause::of_entry(&growth, waits, Cause::OwnRate, &path), Some(expected));
        }
    }
}
