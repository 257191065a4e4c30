//! Keeps the record of one flood.

use std::collections::VecDeque;

use pcap_parser::{LegacyPcapBlock, PcapHeader, ToVec};
use shaper_common::abi::{
    defence::Class,
    key::scramble,
    time::{TICKS_PER_SECOND, Ticks},
};
use shaper_policy::{model::calendar::Moment, syntax::quantity::Unit};

use super::{
    aggregate::Aggregate,
    sample::{Sampled, weight_of},
    signatures::{heavy_aggregates, parties, reports},
    watch::Interval,
};
use crate::report::{
    Count,
    attacks::{Attack, rounded},
};

const KEPT_SAMPLES: usize = 1024;
const PACKETS_IN_A_CAPTURE: usize = 200;

/// All that is stored of an attack.
#[derive(Clone)]
pub struct Record {
    pub attack: Attack,
    pub pcap: Vec<u8>,
}

pub struct Flood {
    pub attack: Attack,
    started: Ticks,
    /// The start of its latest pulse, and the last look that has found it.
    pub resumed: Ticks,
    pub seen_at: Ticks,
    pub described_at: Ticks,
    /// The looks that have found it since `resumed`.
    pub looks: u32,
    refused: Count,
    kept: Reservoir,
    /// The heaviest of all of it.
    pub aggregate: Option<Aggregate>,
}

impl Flood {
    pub fn new(pool: &str, direction: &str, start: Moment) -> Self {
        Self {
            attack: Attack::new(pool, direction, start.wall),
            started: start.ticks,
            resumed: start.ticks,
            seen_at: start.ticks,
            described_at: 0,
            looks: 0,
            refused: Count::default(),
            kept: Reservoir::default(),
            aggregate: None,
        }
    }

    /// For an interval in which it has been found.
    pub fn measure(&mut self, interval: &Interval) {
        let (attack, offered) = (&mut self.attack, interval.offered(Class::Flood));
        (self.seen_at, self.looks) = (interval.end.ticks, self.looks + 1);
        attack.offered += offered;
        attack.clients.offered += interval.offered(Class::Proven);
        attack.clients.lost += interval.refused(Class::Proven);
        Class::ALL.into_iter().for_each(|class| self.refused += interval.refused(class));
        attack.present = offered.per_second(interval.seconds());
        attack.peak_packets_per_second =
            attack.peak_packets_per_second.max(attack.present.packets as f64);
        attack.peak_bytes_per_second =
            attack.peak_bytes_per_second.max(attack.present.bytes as f64);
        attack.ended_at = interval.end.wall;
        self.sum_up();
    }

    fn sum_up(&mut self) {
        let (attack, seconds) =
            (&mut self.attack, (self.seen_at - self.started) as f64 / TICKS_PER_SECOND as f64);
        let mean = attack.offered.per_second(seconds);
        (attack.packets_per_second, attack.bytes_per_second) = (mean.packets as _, mean.bytes as _);
        attack.seconds = rounded(seconds);
        let (refused, none) = (self.refused, Count::default());
        (attack.dropped, attack.would_drop) =
            if attack.observe { (none, refused) } else { (refused, none) };
    }

    pub fn keep<'a>(&mut self, samples: impl Iterator<Item = &'a Sampled>) {
        self.kept.add(samples.cloned());
    }

    /// Takes in a later pulse of the same attack.
    pub fn resume_with(&mut self, pulse: Self) {
        let (attack, later) = (&mut self.attack, pulse.attack);
        attack.offered += later.offered;
        attack.clients.offered += later.clients.offered;
        attack.clients.lost += later.clients.lost;
        attack.peak_packets_per_second =
            attack.peak_packets_per_second.max(later.peak_packets_per_second);
        attack.peak_bytes_per_second =
            attack.peak_bytes_per_second.max(later.peak_bytes_per_second);
        (attack.active, attack.ended_at, attack.present) = (true, later.ended_at, later.present);
        self.refused += pulse.refused;
        (self.resumed, self.seen_at, self.looks) = (pulse.resumed, pulse.seen_at, pulse.looks);
        self.kept.add(pulse.kept.samples().into_iter());
    }

    /// Says what most of it has been, from its start.
    pub fn describe(&mut self, clients: &VecDeque<Sampled>, unit: Unit, now: Ticks) {
        let samples = self.kept.samples();
        let (aggregates, all) = (heavy_aggregates(&samples, unit), weight_of(&samples, unit));
        let attack = &mut self.attack;
        attack.describe(reports(&aggregates, all, clients));
        attack.victims = parties(&samples, |key| key.dst, 0.05, unit);
        attack.sources = parties(&samples, |key| key.src, 0.01, unit);
        attack.observe = weight_of(samples.iter().filter(|it| it.is_observed), unit) > all / 2.0;
        (self.aggregate, self.described_at) = (aggregates.into_iter().next(), now);
        self.sum_up();
    }

    pub fn record(&self) -> Record {
        let kept = self.kept.samples.iter().map(|it| &it.1).filter(|it| !it.headers.is_empty());
        let mut samples = Vec::from_iter(kept.take(PACKETS_IN_A_CAPTURE));
        samples.sort_by_key(|it| it.taken_at);
        let blocks = samples.into_iter().map(|sample| {
            let (data, origlen) = sample.as_ethernet();
            let (ts_sec, ts_usec) =
                (sample.time.as_second() as u32, sample.time.subsec_microsecond() as u32);
            LegacyPcapBlock { ts_sec, ts_usec, caplen: data.len() as u32, origlen, data: &data }
                .to_vec_raw()
        });
        let header = PcapHeader { snaplen: u16::MAX.into(), ..PcapHeader::new() }.to_vec_raw();
        let parts =
            [header].into_iter().chain(blocks).map(|it| it.expect("memory takes any bytes"));
        Record { attack: self.attack.clone(), pcap: parts.flatten().collect() }
    }
}

/// A sample of a whole flood in bounded memory, by priority sampling (Duffield, Lund and Thorup).
#[derive(Default)]
struct Reservoir {
    /// The highest priority first.
    samples: Vec<(f64, Sampled)>,
    /// The highest priority that has been let go.
    threshold: f64,
    seen: u64,
}

impl Reservoir {
    fn add(&mut self, samples: impl Iterator<Item = Sampled>) {
        for sample in samples {
            self.seen += 1;
            let lot = (scramble(scramble(self.seen)) >> 11) as f64 + 1.0;
            self.samples.push((sample.packets * 53_f64.exp2() / lot, sample));
        }
        self.samples.sort_by(|a, b| b.0.total_cmp(&a.0));
        let highest_lost = self.samples.get(KEPT_SAMPLES).map_or(0.0, |it| it.0);
        self.threshold = self.threshold.max(highest_lost);
        self.samples.truncate(KEPT_SAMPLES);
    }

    /// Each stands for those that were let go, too.
    fn samples(&self) -> Vec<Sampled> {
        let weighed =
            |it: &Sampled| Sampled { packets: it.packets.max(self.threshold), ..it.clone() };
        self.samples.iter().map(|it| weighed(&it.1)).collect()
    }
}
