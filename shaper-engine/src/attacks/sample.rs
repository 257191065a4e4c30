//! The packets that the kernel samples, and what becomes of their flows.

use foldhash::HashMap;
use jiff::{SignedDuration, Timestamp};
use shaper_common::{
    abi::{
        connection::{Exchange, Status, connection_sets},
        defence::{Class, Sample},
        flows::Tag,
        key::{Field, Key, traits},
        time::{TICKS_PER_NS, Ticks},
    },
    limiter::{challenge::ticket, connection_table::identify},
    parse::protocol::TCP,
};
use shaper_policy::{model::calendar::Moment, syntax::quantity::Unit};

use crate::view::View;

const ETHERNET_LEN: usize = 14;

#[derive(Clone, Debug)]
pub struct Sampled {
    pub key: Key,
    /// Of its frame, and how much of that is ahead of IP.
    pub size: u32,
    pub link_header: u32,
    /// The [group](shaper_common::abi::defence::Rank::group) of its source.
    pub group: u8,
    pub tally: usize,
    pub is_observed: bool,
    /// The other end has since sent on its flow, and that has turned out to be a real client's.
    pub is_answered: bool,
    pub is_client: bool,
    pub taken_at: Ticks,
    pub time: Timestamp,
    /// How many packets it stands for.
    pub packets: f64,
    pub headers: Box<[u8]>,
}

impl Sampled {
    /// Copies a sample out of the kernel's memory, and gives the slot of its pool too.
    pub fn read(sample: &Sample, now: Moment) -> (u32, Self) {
        let (origin, shape, taken_at) =
            (sample.origin.get(), sample.shape.get(), sample.taken_at.get());
        let age =
            SignedDuration::from_nanos((now.ticks.saturating_sub(taken_at) / TICKS_PER_NS) as _);
        let headers = sample.headers.iter().flat_map(|word| word.get().to_ne_bytes());
        let mut key = sample.key.get();
        // It has been given the ports of the first, which no filter elsewhere could see.
        if key.is_later_fragment() {
            key.replace(Field::SPORT, 0);
            key.replace(Field::DPORT, 0);
        }
        let sampled = Self {
            key,
            size: shape.frame_len,
            link_header: shape.ip_offset.into(),
            group: origin.group,
            tally: usize::from(origin.tally) % Class::TALLIES,
            is_observed: origin.is_observed != 0,
            is_answered: false,
            is_client: false,
            taken_at,
            time: now.wall.checked_sub(age).unwrap_or(now.wall),
            packets: 1.0,
            headers: headers.take(shape.captured.into()).collect(),
        };
        (origin.slot, sampled)
    }

    pub fn class(&self) -> Class {
        Class::ALL[self.tally / 2]
    }

    pub fn is_refused(&self) -> bool {
        self.tally == self.class().tally(true)
    }

    pub fn is_tcp(&self) -> bool {
        self.key.optional(Field::PROTO) == Some(TCP.into())
    }

    pub fn is_syn(&self) -> bool {
        self.is_tcp() && self.key.get(Field::TRAITS) & traits::OPENING_SYN != 0
    }

    pub fn weight(&self, unit: Unit) -> f64 {
        self.packets * if unit == Unit::Bits { self.size.into() } else { 1.0 }
    }

    /// Looks for what has come of an unproven packet. Where no answer crosses the host, a handshake
    /// that goes on has to do.
    pub fn review(&mut self, view: &View, sees_answers: bool, now: Ticks) {
        let header = view.header();
        let set = |tag: Tag| {
            view.memory.connections.get(tag.set_among(connection_sets(header.node_sets)))
        };
        let (tag, from_higher) = identify(&header.secret, &self.key);
        let status = set(tag).and_then(|set| Some(set.entries[set.find(tag)?].status.get()));
        let ticket = ticket(&header.secret, &self.key);
        self.is_answered |= match status.and_then(Status::as_exchange) {
            Some(exchange) if exchange.flags & Exchange::ONE_WAY != 0 && !sees_answers => true,
            Some(exchange) => exchange.has_sent(!from_higher, now),
            None => status.is_some_and(Status::is_completed),
        } || (self.is_syn()
            && set(ticket).is_some_and(|set| set.has_ticket(ticket)));
        self.is_client = self.is_answered && (self.is_tcp() || self.has_come_before());
    }

    /// A server answers forged queries too, but their sources do not come back.
    fn has_come_before(&self) -> bool {
        self.group > 0
    }

    /// It is a client's, or would be if it had been answered.
    pub fn may_be_client(&self) -> bool {
        self.is_client || self.has_come_before()
    }

    /// Its headers and its length as an Ethernet frame, even if its interface has no such header.
    pub fn as_ethernet(&self) -> (Vec<u8>, u32) {
        if self.link_header != 0 {
            return (self.headers.to_vec(), self.size);
        }
        let ether_type: u16 = if self.key.is_v6() { 0x86dd } else { 0x0800 };
        let link = [&[0; ETHERNET_LEN - 2][..], &ether_type.to_be_bytes()].concat();
        ([&link[..], &self.headers].concat(), self.size + ETHERNET_LEN as u32)
    }
}

pub fn weight_of<'a>(samples: impl IntoIterator<Item = &'a Sampled>, unit: Unit) -> f64 {
    samples.into_iter().map(|it| it.weight(unit)).sum()
}

/// The values of a trait with their weights, the heaviest first.
pub fn ranked<'a, T: Copy + Ord + std::hash::Hash>(
    samples: impl IntoIterator<Item = &'a Sampled>,
    unit: Unit,
    trait_of: impl Fn(&Sampled) -> T,
) -> Vec<(T, f64)> {
    let mut weights = HashMap::<T, f64>::default();
    samples.into_iter().for_each(|it| *weights.entry(trait_of(it)).or_default() += it.weight(unit));
    let mut weights = Vec::from_iter(weights);
    weights.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(b.0.cmp(&a.0)));
    weights
}
