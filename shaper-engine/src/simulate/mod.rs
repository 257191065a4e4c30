//! Replays a capture through the same decision that the kernel runs.

pub mod capture;

use std::{cmp::Reverse, io::Read, sync::Arc};

use anyhow::Result;
use foldhash::HashMap;
use jiff::Timestamp;
use serde::Serialize;
use shaper_common::{
    abi::{
        compiled_policy::Header,
        counters::Verdict,
        key::{Field, Key, traits},
        side::Side,
        time::{TICKS_PER_NS, TICKS_PER_SECOND, Ticks},
    },
    classify::Metadata,
    parse::Packet,
    ruling::Ruling,
};
use shaper_policy::{
    Policy, PolicyEntry,
    model::calendar::Moment,
    refuse,
    syntax::{addresses::Addresses, ranges::point_of, values::Net},
};

use self::capture::Frame;
pub use self::capture::{Flaws, peek_start};
use crate::{
    attacks::{PERIOD, Tracker},
    report::{
        Count,
        attacks::Attack,
        bans::{Bans, automatic},
        flows::{Flow, fill_of},
        stats::{Need, Stats},
    },
    view::{View, machines::InProcess},
};

const INTERFACE: u32 = 1;
/// Beyond this many flows, the lighter half of those that have drained are forgotten.
const FLOWS_REMEMBERED: usize = 1 << 20;
/// Longer than any capture, and short enough that no sum of times overflows.
const LATEST: Ticks = 10 * 366 * 86_400 * TICKS_PER_SECOND;

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub stats: Stats,
    pub flows: Vec<SimulatedFlow>,
    pub packets: u64,
    pub seconds: f64,
    /// Frames whose headers the capture lacks in part.
    pub headers_cut: u64,
    pub attacks: Vec<Attack>,
    /// Those that rules have made, with the time that is left when the capture ends.
    #[serde(flatten)]
    pub bans: Bans,
}

#[derive(Serialize)]
pub struct SimulatedFlow {
    #[serde(flatten)]
    pub flow: Flow,
    pub smallest_capacity: String,
}

/// A view of `policy` with one interface: the one named, or else the policy's first. Its clock is
/// zero at `start`.
pub fn offline_view(
    policy: Arc<Policy>,
    interface: Option<&str>,
    start: Timestamp,
) -> Result<View> {
    let name = interface.map_or_else(|| policy.interfaces[0].name.example(), String::from);
    if policy.interface(&name).is_none() {
        refuse!("the policy does not limit an interface named `{name}`");
    }
    View::offline(policy, vec![(INTERFACE, name)], Moment { ticks: 0, wall: start })
}

/// Follows a flow with a bucket of unlimited capacity. Its `peak` is the highest level that a
/// packet found, so any capacity above that would have dropped nothing.
struct UnboundedBucket {
    /// The id of its rule, and the side.
    owner: (u64, Side),
    key: Key,
    admitted: Count,
    refused: Count,
    units: u64,
    empty_at: Ticks,
    peak: Ticks,
}

pub struct Simulation<'a> {
    view: &'a View,
    machine: InProcess<'a>,
    local: Addresses,
    unbounded: HashMap<u64, UnboundedBucket>,
    sweep_at: usize,
    /// The highest peak among forgotten flows, by owner.
    peaks: HashMap<(u64, Side), Ticks>,
    tracker: Tracker,
    next_look: Ticks,
    first_ns: Option<i128>,
    packets: u64,
    headers_cut: u64,
}

impl<'a> Simulation<'a> {
    pub fn new(view: &'a View, local: &[Net]) -> Self {
        Self {
            view,
            machine: InProcess::replay(view, view.dimensions.matches),
            local: Addresses::of(local),
            unbounded: HashMap::default(),
            sweep_at: FLOWS_REMEMBERED,
            peaks: HashMap::default(),
            tracker: Tracker::default(),
            next_look: 0,
            first_ns: None,
            packets: 0,
            headers_cut: 0,
        }
    }

    pub fn replay(&mut self, capture: impl Read + Send) -> Result<Flaws> {
        self.replay_with(capture, |_| {})
    }

    pub fn replay_with(
        &mut self,
        capture: impl Read + Send,
        mut each: impl FnMut(Ruling),
    ) -> Result<Flaws> {
        capture::read(capture, |frame| each(self.offer(frame)))
    }

    fn offer(&mut self, Frame { ns, bytes, mut envelope, lost_header }: Frame) -> Ruling {
        // Captures from several queues are a little out of order. A host's clock never runs back.
        let since_start = ns.map_or(0, |ns| ns - *self.first_ns.get_or_insert(ns));
        let since_start = since_start.saturating_mul(TICKS_PER_NS.into());
        let now = since_start.clamp(self.machine.now.get().into(), LATEST.into()) as Ticks;
        // After a gap in the capture, the last looks before this packet are enough to end any attack.
        self.next_look = self.next_look.max(now.saturating_sub(16 * PERIOD));
        while self.next_look <= now && self.view.memory.sources.get(0).is_some() {
            self.tracker.look(self.view, self.moment(self.next_look));
            self.next_look += PERIOD;
        }
        self.machine.now.set(now);
        envelope.interface = INTERFACE;
        let (mut packet, mut metadata) = self.machine.parse(bytes, &envelope);
        packet.bytes = packet.bytes.saturating_add(lost_header);
        let is_local = |key: &Key| {
            let src = point_of(key.src);
            self.local.0[key.get(Field::FAMILY) as usize].contains((src, src))
        };
        // Either address of a tunnel's near end will do.
        let has_tunnels = self.view.header().flags & Header::TUNNELS != 0;
        if is_local(&packet.key) || (has_tunnels && is_local(&Packet::parse(bytes, &envelope).key))
        {
            packet.key.mark(Field::TRAITS, traits::EGRESS);
        }
        self.packets += 1;
        self.headers_cut +=
            u64::from(packet.notes & Packet::MALFORMED != 0 && bytes.len() < envelope.len as usize);

        let ruling = self.machine.decide(&mut packet, &mut metadata);
        if packet.notes & Packet::EXEMPT == 0 && ruling.verdict != Verdict::Banned {
            self.charge_unbounded(&packet, &metadata, ruling.verdict, now);
        }
        ruling
    }

    fn moment(&self, ticks: Ticks) -> Moment {
        let ns = self.first_ns.unwrap_or(0).saturating_add((ticks / TICKS_PER_NS).into());
        Moment { ticks, wall: Timestamp::from_nanosecond(ns).unwrap_or_default() }
    }

    fn charge_unbounded(
        &mut self,
        packet: &Packet,
        metadata: &Metadata,
        verdict: Verdict,
        now: Ticks,
    ) {
        let (machine, header) = (&self.machine, self.view.header());
        let found = machine.with_side(packet, metadata, |side, key| {
            ((side.entry.id, side.side), key, side.tag(header, &key), side.action.limits.rate)
        });
        let Some((owner, key, tag, limit)) = found.filter(|it| it.3.capacity != 0) else { return };
        let record =
            self.unbounded.entry(tag.0).or_insert_with(|| UnboundedBucket::new(owner, key));

        let units = limit.units(packet.bytes.into(), packet.segments.into());
        record.peak = record.peak.max(record.empty_at.saturating_sub(now));
        record.empty_at = record.empty_at.max(now).saturating_add(limit.cost(units, record.units));
        record.units += units;
        *(if verdict == Verdict::Pass { &mut record.admitted } else { &mut record.refused }) +=
            Count { packets: packet.segments.into(), bytes: packet.bytes.into() };
        if self.unbounded.len() > self.sweep_at {
            self.forget_light_flows(now);
        }
    }

    fn forget_light_flows(&mut self, now: Ticks) {
        let mut weights = Vec::from_iter(self.unbounded.values().map(UnboundedBucket::weight));
        let median = *weights.select_nth_unstable(self.unbounded.len() / 2).1;
        for (_, record) in
            self.unbounded.extract_if(|_, it| it.empty_at <= now && it.weight() <= median)
        {
            record.raise(&mut self.peaks);
        }
        self.sweep_at = FLOWS_REMEMBERED.max(2 * self.unbounded.len());
    }

    pub fn report(mut self, top: usize) -> Report {
        let (view, now) = (self.view, self.machine.now.get());
        self.unbounded.values().for_each(|record| record.raise(&mut self.peaks));
        let entries: HashMap<_, _> =
            view.policy.entries().map(|entry| (entry.id.0, entry)).collect();
        let mut stats = Stats::of(view, |_| true, now);
        for (rule, entry) in stats.rules.iter_mut().zip(view.policy.entries()) {
            let needs = entry.sides().filter_map(|side| {
                Some((smallest(entry, side, *self.peaks.get(&(entry.id.0, side))?)?, side))
            });
            rule.need = needs.max().zip(entry.config.buckets).map(|((units, side), sizes)| Need {
                limit: sizes[side].into(),
                smallest_capacity: sizes[side].amount(units).to_string(),
            });
        }

        let mut unbounded = Vec::from_iter(self.unbounded.iter());
        unbounded.sort_unstable_by_key(|(_, it)| {
            (Reverse(it.weight()), it.key.src, it.key.dst, it.key.fields)
        });
        let flows = unbounded.into_iter().take(top).filter_map(|(tag, record)| {
            let (entry, side) = (entries[&record.owner.0], record.owner.1);
            let level = view
                .bucket_of(entry, side, *tag)
                .map_or(0.0, |bucket| fill_of(view, entry, side, bucket, now));
            let counts = [record.admitted, record.refused];
            let flow = Flow::counted(view, entry, side, &record.key, level, counts);
            let smallest_capacity =
                entry.config.buckets?[side].amount(smallest(entry, side, record.peak)?).to_string();
            Some(SimulatedFlow { flow, smallest_capacity })
        });
        let seconds = now as f64 / TICKS_PER_SECOND as f64;
        let (end, bans) = (self.moment(now), self.machine.bans().into_iter());
        let describe = automatic(&view.policy, end);
        Report {
            attacks: self.tracker.attacks().attacks,
            bans: Bans::of(bans.map(|(prefix, ban)| (prefix, describe(ban))).collect(), top, end),
            stats,
            flows: flows.collect(),
            packets: self.packets,
            seconds,
            headers_cut: self.headers_cut,
        }
    }
}

/// The fewest bytes or packets that are more than `peak`.
fn smallest(entry: PolicyEntry, side: Side, peak: Ticks) -> Option<u64> {
    Some(entry.config.buckets?[side].capacity_above(peak))
}

impl UnboundedBucket {
    fn new(owner: (u64, Side), key: Key) -> Self {
        let none = Count::default();
        Self { owner, key, admitted: none, refused: none, units: 0, empty_at: 0, peak: 0 }
    }

    fn weight(&self) -> u64 {
        self.admitted.bytes + self.refused.bytes
    }

    fn raise(&self, peaks: &mut HashMap<(u64, Side), Ticks>) {
        let peak = peaks.entry(self.owner).or_default();
        *peak = self.peak.max(*peak);
    }
}
