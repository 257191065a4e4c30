//! All about one subscriber, rule or pool, for whoever has to say why it is slow.

mod answer;
pub mod cause;
pub mod sample;
mod tap;
mod trouble;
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
    state::Cut,
};
use shaper_policy::{
    PolicyEntry,
    model::subject::{Kind, Subject},
    syntax::{
        quantity::{Rate, Unit},
        sides::side_named,
        values::{Action, Net},
    },
};

use self::{
    cause::{Cause, Load, NEARLY_FULL},
    sample::SampledFlow,
    watch::{Watch, membership},
};
use super::{
    flows::{Flow, Flows},
    key::FlowKey,
    pools::Speed,
    quality::Tcp,
    quotas::{QuotaUse, Quotas},
    status::TemporaryStatus,
    tree::{Branch, Member, PoolSide, Traffic},
    usage::Usage,
};
use crate::{
    clock::{moment, now},
    quality::{End, Monitor, Recent},
    view::{View, count::Counts},
};

#[derive(Debug, Serialize, Deserialize)]
pub struct Overview {
    pub name: String,
    pub kind: Kind,
    /// It is the rule of a container.
    #[serde(default)]
    pub container: bool,
    /// Of a subscriber.
    pub circuit: Option<String>,
    pub addresses: Vec<String>,
    /// Its keys in the policy, with those that it takes from its section.
    pub plan: Map<String, Json>,
    /// Those of its keys that will change back.
    #[serde(default)]
    pub temporary: Vec<TemporaryStatus>,
    /// How long it was watched.
    pub seconds: f64,
    /// What holds it back, in one sentence, and the cause that this names.
    #[serde(default)]
    pub answer: String,
    #[serde(default)]
    pub held_by: Option<Cause>,
    pub directions: Vec<Present>,
    #[serde(flatten)]
    pub tcp: Tcp,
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
    /// As for [`PoolStats`](super::pools::PoolStats).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub carries: Option<String>,
    /// The one in force, which may be that of a burst or of a spent quota.
    pub rate: Option<Rate>,
    /// What `adapt` has made of it, while that is less.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lowered_to: Option<Speed>,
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
    /// Its limits and its pools have had much room on the whole, whatever they did to a burst.
    #[serde(skip)]
    has_room: bool,
}

impl Present {
    /// What people call its direction.
    pub fn way(&self) -> &str {
        self.carries.as_ref().unwrap_or(&self.direction)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Level {
    pub name: String,
    pub directions: Vec<PoolSide>,
}

/// How many rows the lists of an [`Overview`] may have.
#[derive(Clone, Copy)]
pub struct Rows {
    pub top: usize,
    /// With none, no packets are sampled and the flow table is not read.
    pub flows: usize,
}

impl Overview {
    /// Blocks for `interval` while it measures. The caller fills in `last_day`, and calls [`Self::conclude`].
    pub fn watch(view: &View, subject: Subject, rows: Rows, interval: Duration) -> Self {
        let until = Instant::now() + interval;
        match subject {
            Subject::Entry(entry, address) => Self::of_entry(view, entry, address, rows, until),
            Subject::Pool(pool) => Self::of_pool(view, pool, rows, until),
        }
    }

    /// Adds what is measured of its TCP, and the answer.
    pub fn conclude(&mut self, view: &View, subject: Subject, monitor: &Monitor) {
        let (pool, has_subscriber_sides) = match subject {
            Subject::Entry(entry, _) => {
                (view.policy.pool_of(entry.config), entry.has_subscriber_sides())
            }
            Subject::Pool(pool) => (Some(pool), view.policy.pools[pool].has_subscriber_sides()),
        };
        let recent = monitor.recent(subject.id(&view.policy), now());
        self.tcp = Tcp::of(&recent.quality, has_subscriber_sides);
        let segments = |it: &Present| recent.quality.segments[side_named(&it.direction)].all;
        // The other direction may have only acknowledgements.
        let busiest = self
            .directions
            .iter_mut()
            .rev()
            .max_by_key(|it| (segments(it), it.traffic.passing.bytes));
        // The senders of a pool are held back by their own plans.
        let is_bulk = recent.is_bulk && self.kind != Kind::Pool;
        let slow_end = trouble::slow_end(&Recent { is_bulk, ..recent });
        if let (Some(present), Some(end)) = (busiest, slow_end)
            && (present.held_by.is_none() || present.has_room)
        {
            present.held_by = Some(match end {
                End::Near => trouble::near_cause(view, monitor, pool, now()),
                End::Far => Cause::FarSide,
            });
        }
        self.held_by = self.most_held().and_then(|it| it.held_by.clone());
        self.answer = self.sentence(trouble::slow_end(&Recent { is_bulk: false, ..recent }));
    }

    fn of_entry(
        view: &View,
        entry: PolicyEntry,
        address: Option<Net>,
        Rows { top, flows }: Rows,
        until: Instant,
    ) -> Self {
        let roster = &view.policy.roster;
        let subscriber = roster.index_of_id(entry.id).map(|index| &roster.subscribers[index]);
        let nets = subscriber.map_or(address.as_slice(), |it| &it.addresses);
        let has_one_bucket = entry.config.scope.parts.is_empty();
        let (watch, sampled) = thread::scope(|scope| {
            let nets = Vec::from_iter(nets.iter().map(|net| net.0));
            let sample = move || sample::heaviest(view, entry, &nets, flows, until);
            let sampler = (has_one_bucket && flows > 0).then(|| scope.spawn(sample));
            let watch = Watch::keep(view, Subject::Entry(entry, address), 0, until);
            (watch, sampler.map(|it| it.join().expect("sampling does not panic")))
        });
        let Watch { tree, growth, waits, busy, busy_pools } = watch;
        let path = path_from(view, view.policy.pool_of(entry.config), tree.pools).0;

        // Asked for by an address, a rule shows the key of that address if it has such keys.
        let key = address.map(|it| it.to_string()).filter(|it| FlowKey::parse(it, entry).is_ok());
        let quotas = Quotas::read(view, Some(entry.name), key.as_deref(), top, moment());
        let quotas = quotas.unwrap_or_default().quotas;
        let is_spent = has_one_bucket && quotas.iter().any(|it| it.remaining == 0);
        let then = entry.config.extras.then.filter(|_| is_spent).map(|(size, _)| size.rate);
        // These causes hold even while it sends nothing.
        let block = match entry.config.action {
            _ if entry.config.is_suspended() => Some(Cause::Suspended),
            Action::Drop => Some(Cause::Action),
            _ => (is_spent && then.is_none()).then_some(Cause::Quota),
        };
        let block = block.filter(|_| !entry.config.observe);
        let is_spent = is_spent || growth.iter().any(|it| it[Verdict::QuotaSpent].packets > 0);

        let directions = entry.sides().map(|side| {
            let pools = crossed(view, &path, side, subscriber.is_some());
            let (growth, waits) = (&growth[side], waits[side]);
            let size = view
                .burst_left(entry, side, now())
                .or(entry.config.buckets.map(|sizes| sizes[side]));
            let rate = then.or(size.map(|it| it.rate));
            let traffic = Traffic::of([growth[Verdict::Pass], growth.dropped()], tree.seconds);
            let cut = entry.config.adaptation.as_ref().and(view.entry(entry.id));
            let cut = cut.map(|(_, rule)| Cut(view.cut(rule, side).get()));
            let lowered_to = cut.zip(rate).and_then(|(cut, rate)| Speed::under(cut, rate, now()));
            let passing = |unit| traffic.passing.counted_in(unit);
            let load = rate.map_or(0.0, |it| {
                passing(it.unit) / lowered_to.map_or(it.per_second(), Speed::per_second)
            });
            let weight = entry.config.extras.pool.as_ref().map_or(1, |it| it.weight);
            let load = Load {
                own: if has_one_bucket { load.max(busy[side]).min(1.0) } else { load },
                by_weight: passing(pools.first().map_or(Unit::Bits, |it| it.stats.unit()))
                    / f64::from(weight),
            };
            let own = if is_spent { Cause::Quota } else { Cause::OwnRate };
            let is_busy = |it: &PoolSide| is_busy(view, &busy_pools, it);
            // Many keys together may reach the rate that none of them does.
            let goes_by_load = has_one_bucket || growth[Counter::CLAMPED].packets > 0;
            let by_load = cause::of_load(&load, own.clone(), &pools, is_busy)
                .filter(|_| goes_by_load && !entry.config.observe && traffic.passing.packets > 0);
            let offered =
                load.own * (1.0 + traffic.dropping.bytes as f64 / traffic.passing.bytes as f64);
            let has_room = by_load.is_none() && block.is_none() && offered < NEARLY_FULL;
            let held_by = cause::of_entry(growth, waits, own, &pools).or(by_load);
            Present {
                direction: entry.side_name(side).into(),
                carries: None,
                rate,
                lowered_to,
                has_room,
                traffic,
                reasons: reasons(growth),
                marked: growth[Counter::MARKED].packets,
                clamped: growth[Counter::CLAMPED].packets,
                wait_seconds: waits.own.max(waits.above),
                held_by: block
                    .clone()
                    .filter(|it| *it == Cause::Suspended)
                    .or(held_by)
                    .or(block.clone()),
            }
        });
        let directions = directions.collect();
        let mut warnings = Vec::from_iter(Subject::Entry(entry, address).caveat(&view.policy));
        let sampled_flows = sampled.unwrap_or(Ok(Vec::new())).unwrap_or_else(|error| {
            warnings.push(format!("its flows are not shown: {error:#}"));
            Vec::new()
        });
        let keys = if has_one_bucket { 0 } else { flows };
        Self {
            name: entry.name.into(),
            kind: Kind::of(entry.id),
            container: view.policy.is_container(entry.name),
            circuit: subscriber.and_then(|it| it.circuit.clone()),
            addresses: subscriber.iter().flat_map(|it| &it.addresses).map(Net::to_string).collect(),
            plan: object(entry.fields),
            temporary: Vec::new(),
            seconds: tree.seconds,
            answer: String::new(),
            held_by: None,
            directions,
            tcp: Tcp::default(),
            path,
            children: Vec::new(),
            child_count: 0,
            busiest: Vec::new(),
            flows: Flows::of(view, keys, |it| it.id == entry.id, address, now()).flows,
            sampled_flows,
            quotas,
            last_day: None,
            warnings,
        }
    }

    fn of_pool(view: &View, index: usize, Rows { top, flows }: Rows, until: Instant) -> Self {
        let (policy, subject) = (&view.policy, Subject::Pool(index));
        let (pool, Watch { tree, growth, waits, busy_pools, .. }) =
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
                carries: own.stats.carries.clone(),
                rate: own.stats.rate,
                lowered_to: own.stats.lowered_to,
                has_room: false,
                traffic: own.traffic,
                reasons: reasons(&growth[side]),
                marked: growth[side][Counter::MARKED].packets,
                clamped: growth[side][Counter::CLAMPED].packets,
                wait_seconds: waits[side].own.max(waits[side].above),
                held_by: cause::of_pool(refused, waits[side], &pools).or_else(|| {
                    let is_busy = |it: &PoolSide| is_busy(view, &busy_pools, it);
                    let passing = own.traffic.passing.counted_in(own.stats.unit());
                    let load = Load {
                        own: cause::load_here(own).max(is_busy(own).into()).min(1.0),
                        by_weight: passing / f64::from(pool.weight()),
                    };
                    cause::of_load(&load, Cause::OwnRate, &pools[1..], is_busy)
                        .filter(|_| passing > 0.0)
                }),
            }
        });
        let (directions, is_member) = (directions.collect(), membership(view, index));
        let is_wanted = |it: PolicyEntry| !it.config.scope.parts.is_empty() && is_member(it);
        Self {
            name: pool.name.clone(),
            kind: Kind::Pool,
            container: false,
            circuit: None,
            addresses: Vec::new(),
            plan: object(&pool.fields),
            temporary: Vec::new(),
            seconds: tree.seconds,
            answer: String::new(),
            held_by: None,
            directions,
            tcp: Tcp::default(),
            path: path.split_off(1),
            child_count: children.len(),
            children: busiest_pools(children, top),
            busiest,
            flows: Flows::of(view, flows, is_wanted, None, now()).flows,
            sampled_flows: Vec::new(),
            quotas: Vec::new(),
            last_day: None,
            warnings: Vec::new(),
        }
    }
}

fn is_busy(view: &View, shares: &[(usize, [f64; 2])], PoolSide { stats, .. }: &PoolSide) -> bool {
    let own = shares.iter().find(|it| view.policy.pools[it.0].name == stats.name);
    own.is_some_and(|it| it.1[stats.side()] >= NEARLY_FULL)
}

/// A pool and those above it, and its busiest members.
fn path_from(view: &View, pool: Option<usize>, mut all: Vec<Branch>) -> (Vec<Level>, Vec<Member>) {
    let lineage = pool.into_iter().flat_map(|pool| view.policy.lineage(pool));
    let branches = lineage.filter_map(|pool| {
        let at = all.iter().position(|it| it.name == view.policy.pools[pool].name)?;
        let Branch { name, directions, busiest, .. } = all.swap_remove(at);
        Some((Level { name, directions }, busiest))
    });
    let (path, busiest): (Vec<_>, Vec<_>) = branches.unzip();
    (path, busiest.into_iter().next().unwrap_or_default())
}

fn busiest_pools(mut pools: Vec<Branch>, top: usize) -> Vec<Level> {
    pools.sort_by_key(|pool| Reverse(pool.bytes()));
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
