//! All about one subscriber, rule or pool, for whoever has to say why it is slow.

pub mod cause;
pub mod sample;
mod tap;
mod watch;

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    thread,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};
use shaper_common::abi::{
    counters::{Counter, Verdict},
    side::Side,
};
use shaper_policy::{
    PolicyEntry,
    model::subject::{Kind, Subject},
    syntax::{
        quantity::Rate,
        values::{Action, Net},
    },
};

use self::{
    cause::Cause,
    sample::SampledFlow,
    watch::{Watch, membership},
};
use super::{
    flows::{Flow, Flows},
    key::FlowKey,
    quotas::{QuotaUse, Quotas},
    tree::{Branch, Member, PoolSide, Traffic},
    usage::Usage,
};
use crate::{
    clock::{moment, now},
    view::{View, count::Counts},
};

#[derive(Debug, Serialize, Deserialize)]
pub struct Overview {
    pub name: String,
    pub kind: Kind,
    /// Of a subscriber.
    pub circuit: Option<String>,
    pub addresses: Vec<String>,
    /// Its keys in the policy, with those that it takes from its section.
    pub plan: Map<String, Json>,
    /// How long it was watched.
    pub seconds: f64,
    pub directions: Vec<Present>,
    /// The pools above it, the nearest first.
    pub path: Vec<Level>,
    /// The busiest of the pools right below a pool, and how many of those there are in all.
    pub children: Vec<Level>,
    pub child_count: usize,
    /// Of a pool.
    pub busiest: Vec<Member>,
    /// The heaviest buckets of rules that have one for each key.
    pub flows: Vec<Flow>,
    /// The heaviest flows of a subscriber, or of a rule with one bucket.
    pub sampled_flows: Vec<SampledFlow>,
    /// The fullest first.
    pub quotas: Vec<QuotaUse>,
    pub last_day: Option<Usage>,
    /// Why a part is missing.
    pub warnings: Vec<String>,
}

/// One direction while it was watched.
#[derive(Debug, Serialize, Deserialize)]
pub struct Present {
    pub direction: String,
    /// The one in force, which may be that of a spent quota.
    pub rate: Option<Rate>,
    #[serde(flatten)]
    pub traffic: Traffic,
    /// Dropped packets by reason. Those of a pool are those of its members.
    pub reasons: BTreeMap<String, u64>,
    pub marked: u64,
    /// Packets of the TCP connections whose window is being lowered.
    #[serde(default)]
    pub clamped: u64,
    /// How long its backlog takes to leave.
    pub wait_seconds: f64,
    pub held_by: Option<Cause>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Level {
    pub name: String,
    pub directions: Vec<PoolSide>,
}

impl Overview {
    /// Blocks for `interval` while it measures. The caller fills in `last_day`.
    pub fn watch(view: &View, subject: Subject, top: usize, interval: Duration) -> Self {
        let until = Instant::now() + interval;
        match subject {
            Subject::Entry(entry, address) => Self::of_entry(view, entry, address, top, until),
            Subject::Pool(pool) => Self::of_pool(view, pool, top, until),
        }
    }

    fn of_entry(
        view: &View,
        entry: PolicyEntry,
        address: Option<Net>,
        top: usize,
        until: Instant,
    ) -> Self {
        let roster = &view.policy.roster;
        let subscriber = roster.index_of_id(entry.id).map(|index| &roster.subscribers[index]);
        let nets = subscriber.map_or(address.as_slice(), |it| &it.addresses);
        let has_one_bucket = entry.config.scope.parts.is_empty();
        let (watch, sampled) = thread::scope(|scope| {
            let nets = Vec::from_iter(nets.iter().map(|net| net.0));
            let sample = move || sample::heaviest(view, entry, &nets, top, until);
            let sampler = has_one_bucket.then(|| scope.spawn(sample));
            let watch = Watch::keep(view, Subject::Entry(entry, address), 0, until);
            (watch, sampler.map(|it| it.join().expect("sampling does not panic")))
        });
        let Watch { tree, growth, waits } = watch;
        let path = path_from(view, view.policy.pool_of(entry.config), tree.pools).0;

        // Asked for by an address, a rule shows the key of that address if it has such keys.
        let key = address.map(|it| it.to_string()).filter(|it| FlowKey::parse(it, entry).is_ok());
        let quotas = Quotas::read(view, Some(entry.name), key.as_deref(), top, moment());
        let quotas = quotas.unwrap_or_default().quotas;
        let is_spent = has_one_bucket && quotas.iter().any(|it| it.remaining == 0);
        let then = entry.config.extras.then.filter(|_| is_spent).map(|(size, _)| size.rate);
        // These causes hold even while it sends nothing.
        let block = match entry.config.action {
            Action::Drop => Some(Cause::Action),
            _ => (is_spent && then.is_none()).then_some(Cause::Quota),
        };
        let block = block.filter(|_| !entry.config.observe);
        let is_spent = is_spent || growth.iter().any(|it| it[Verdict::QuotaSpent].packets > 0);

        let directions = entry.sides().map(|side| {
            let pools = crossed(view, &path, side, subscriber.is_some());
            let (growth, waits) = (&growth[side], waits[side]);
            let rate = then.or(entry.config.buckets.map(|sizes| sizes[side].rate));
            let traffic = Traffic::of([growth[Verdict::Pass], growth.dropped()], tree.seconds);
            let load = rate.map_or(0.0, |it| traffic.passing.counted_in(it.unit) / it.per_second());
            let own = if is_spent { Cause::Quota } else { Cause::OwnRate };
            let held_by = cause::of_entry(growth, waits, own.clone(), &pools)
                .or_else(|| cause::of_clamping(growth, load, own, &pools));
            Present {
                direction: entry.side_name(side).into(),
                rate,
                traffic,
                reasons: reasons(growth),
                marked: growth[Counter::MARKED].packets,
                clamped: growth[Counter::CLAMPED].packets,
                wait_seconds: waits.own.max(waits.above),
                held_by: held_by.or(block.clone()),
            }
        });
        let directions = directions.collect();
        let mut warnings = Vec::from_iter(Subject::Entry(entry, address).caveat(&view.policy));
        let sampled_flows = sampled.unwrap_or(Ok(Vec::new())).unwrap_or_else(|error| {
            warnings.push(format!("its flows are not shown: {error:#}"));
            Vec::new()
        });
        let is_wanted = |it: PolicyEntry| it.id == entry.id && !has_one_bucket;
        Self {
            name: entry.name.into(),
            kind: Kind::of(entry.id),
            circuit: subscriber.and_then(|it| it.circuit.clone()),
            addresses: subscriber.iter().flat_map(|it| &it.addresses).map(Net::to_string).collect(),
            plan: object(entry.fields),
            seconds: tree.seconds,
            directions,
            path,
            children: Vec::new(),
            child_count: 0,
            busiest: Vec::new(),
            flows: Flows::of(view, top, is_wanted, address.filter(|_| !has_one_bucket), now())
                .flows,
            sampled_flows,
            quotas,
            last_day: None,
            warnings,
        }
    }

    fn of_pool(view: &View, index: usize, top: usize, until: Instant) -> Self {
        let (policy, subject) = (&view.policy, Subject::Pool(index));
        let (pool, Watch { tree, growth, waits }) =
            (&policy.pools[index], Watch::keep(view, subject, top, until));
        let dropped_below = Side::BOTH.map(|side| {
            let is_below = |it: &&Branch| {
                policy.lineage(policy.pool_indices[&it.name]).skip(1).any(|it| it == index)
            };
            let below = tree.pools.iter().filter(is_below).flat_map(|it| &it.directions);
            let below = below.filter(|it| it.stats.direction == pool.side_name(side));
            below.map(|it| it.traffic.dropping.packets as f64 * tree.seconds).sum::<f64>()
        });
        let (children, others): (Vec<_>, _) = (tree.pools.into_iter()).partition(|it| {
            policy.pools[policy.pool_indices[&it.name]].parent() == Some(&pool.name)
        });
        let (mut path, busiest) = path_from(view, Some(index), others);
        let directions = path[0].directions.iter().map(|own| {
            let side = own.stats.side();
            let pools = crossed(view, &path, side, pool.has_subscriber_sides());
            let by_pools =
                growth[side][Verdict::Pool].packets + growth[side][Verdict::Shed].packets;
            // The counters are not read at one instant, so a difference of up to 10% means nothing.
            let refused =
                own.traffic.dropping.packets > 0 || by_pools as f64 > 1.1 * dropped_below[side];
            Present {
                direction: own.stats.direction.clone(),
                rate: own.stats.rate,
                traffic: own.traffic,
                reasons: reasons(&growth[side]),
                marked: growth[side][Counter::MARKED].packets,
                clamped: growth[side][Counter::CLAMPED].packets,
                wait_seconds: waits[side].own.max(waits[side].above),
                held_by: cause::of_pool(refused, waits[side], &pools).or_else(|| {
                    let load = cause::load_here(own);
                    cause::of_clamping(&growth[side], load, Cause::OwnRate, &pools[1..])
                }),
            }
        });
        let (directions, is_member) = (directions.collect(), membership(view, subject));
        let is_wanted = |it: PolicyEntry| !it.config.scope.parts.is_empty() && is_member(it);
        Self {
            name: pool.name.clone(),
            kind: Kind::Pool,
            circuit: None,
            addresses: Vec::new(),
            plan: object(&pool.fields),
            seconds: tree.seconds,
            directions,
            path: path.split_off(1),
            child_count: children.len(),
            children: busiest_pools(children, top),
            busiest,
            flows: Flows::of(view, top, is_wanted, None, now()).flows,
            sampled_flows: Vec::new(),
            quotas: Vec::new(),
            last_day: None,
            warnings: Vec::new(),
        }
    }
}

/// A pool and those above it, and its busiest members.
fn path_from(view: &View, pool: Option<usize>, mut all: Vec<Branch>) -> (Vec<Level>, Vec<Member>) {
    let lineage = pool.into_iter().flat_map(|pool| view.policy.lineage(pool));
    let branches = lineage.filter_map(|pool| {
        let at = all.iter().position(|it| it.name == view.policy.pools[pool].name)?;
        let Branch { name, directions, busiest } = all.swap_remove(at);
        Some((Level { name, directions }, busiest))
    });
    let (path, busiest): (Vec<_>, Vec<_>) = branches.unzip();
    (path, busiest.into_iter().next().unwrap_or_default())
}

fn busiest_pools(mut pools: Vec<Branch>, top: usize) -> Vec<Level> {
    let passing =
        |pool: &Branch| pool.directions.iter().map(|it| it.traffic.passing.bytes).sum::<u64>();
    pools.sort_by_key(|pool| Reverse(passing(pool)));
    pools
        .into_iter()
        .take(top)
        .map(|Branch { name, directions, .. }| Level { name, directions })
        .collect()
}

/// The directions of the pools on `path` that the traffic of one side may go through.
fn crossed<'a>(
    view: &View,
    path: &'a [Level],
    side: Side,
    has_subscriber_sides: bool,
) -> Vec<&'a PoolSide> {
    // Which way a download crosses a pool of ingress and egress depends on the interface.
    let is_crossed = |it: &&PoolSide| {
        let pool = &view.policy.pools[view.policy.pool_indices[&it.stats.name]];
        it.stats.direction == pool.side_name(side)
            || (has_subscriber_sides && !pool.has_subscriber_sides())
    };
    path.iter().flat_map(|it| &it.directions).filter(is_crossed).collect()
}

fn reasons(growth: &Counts) -> BTreeMap<String, u64> {
    growth.reasons().map(|(reason, packets)| (reason.into(), packets)).collect()
}

fn object(fields: &impl Serialize) -> Map<String, Json> {
    serde_json::to_value(fields).and_then(serde_json::from_value).expect("fields are an object")
}
