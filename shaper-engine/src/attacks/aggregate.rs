//! Finds a flood's signature: the narrowest description that still fits a large part of the sampled
//! packets.

use std::{collections::VecDeque, ops::RangeInclusive};

use foldhash::HashSet;
use shaper_common::abi::{
    defence::Signature,
    key::{Field, Key, family, traits},
    time::Ticks,
};
use shaper_policy::syntax::{
    quantity::Unit,
    ranges::{halves, net_at, point_of, prefix_mask},
    values::{Net, Proto},
};

use super::sample::{Sampled, ranked, weight_of};
use crate::report::attacks::{SignatureReport, rounded};

/// The TTL is noted where all have the same. To narrow a flood by it would only pick one of its paths.
const FIELDS: [Field; 7] = [
    Field::FAMILY,
    Field::PROTO,
    Field::TRAITS,
    Field::SPORT,
    Field::DPORT,
    Field::KIND,
    Field::TTL,
];
/// A shorter prefix tells nothing about a flood.
const SHORTEST_PREFIX: u32 = 8;

/// All that some packets have in common.
#[derive(Clone)]
pub struct Aggregate {
    example: Sampled,
    /// Of the source and the destination.
    prefix_lens: [u32; 2],
    fields: Vec<Field>,
    sizes: RangeInclusive<u32>,
    pub weight: f64,
}

fn ends(key: &Key) -> [u128; 2] {
    [key.src, key.dst].map(point_of)
}

impl Aggregate {
    /// Narrows the packets down one trait at a time, for as long as `least` of their weight is left.
    pub fn narrowest(packets: &[&Sampled], least: f64, unit: Unit) -> Option<Self> {
        let mut members = packets.to_vec();
        loop {
            let aggregate = Self::of(&members, unit)?;
            let parts = aggregate.open_traits().filter_map(|trait_of| {
                let values = ranked(members.iter().copied(), unit, &trait_of);
                (values.len() > 1).then(|| (trait_of, values[0]))
            });
            match parts.max_by(|a, b| a.1.1.total_cmp(&b.1.1)).filter(|part| part.1.1 >= least) {
                Some((trait_of, (value, _))) => members.retain(|it| trait_of(it) == value),
                None => return Some(aggregate),
            }
        }
    }

    fn of(packets: &[&Sampled], unit: Unit) -> Option<Self> {
        let example = (*packets.first()?).clone();
        let is_common =
            |field: &Field| packets.iter().all(|it| it.key.get(*field) == example.key.get(*field));
        let longest = match example.key.get(Field::FAMILY) {
            family::V4 if is_common(&Field::FAMILY) => 32,
            family::V6 if is_common(&Field::FAMILY) => 128,
            _ => 0,
        };
        let prefix_lens = [0, 1].map(|end| {
            let differences = packets
                .iter()
                .fold(0, |all, it| all | ends(&it.key)[end] ^ ends(&example.key)[end]);
            Some(differences.leading_zeros().min(longest))
                .filter(|len| *len >= SHORTEST_PREFIX)
                .unwrap_or(0)
        });
        let sizes = || packets.iter().map(|it| it.size);
        let (fields, sizes) =
            (FIELDS.into_iter().filter(is_common).collect(), sizes().min()?..=sizes().max()?);
        Some(Self {
            example,
            prefix_lens,
            fields,
            sizes,
            weight: weight_of(packets.iter().copied(), unit),
        })
    }

    /// The traits in which its packets still differ. That of an address is its next byte.
    fn open_traits(&self) -> impl Iterator<Item = Box<dyn Fn(&Sampled) -> u128>> {
        type Trait = Box<dyn Fn(&Sampled) -> u128>;
        let fields = FIELDS.into_iter().filter(|it| !self.fields.contains(it) && *it != Field::TTL);
        let fields =
            fields.map(|field| Box::new(move |it: &Sampled| it.key.get(field).into()) as Trait);
        let addresses = (0..2).map(|end| {
            let mask = prefix_mask(self.prefix_lens[end] / 8 * 8 + 8);
            Box::new(move |it: &Sampled| ends(&it.key)[end] & mask) as Trait
        });
        fields.chain(addresses).chain([Box::new(|it: &Sampled| it.size.into()) as Trait])
    }

    fn mask(&self) -> [u64; 6] {
        let [src, dst] = self.prefix_lens.map(|len| halves(prefix_mask(len)));
        let mut mask = Key { src, dst, fields: [0; 2] };
        self.fields.iter().for_each(|field| mask.mark(*field, field.all_ones()));
        bytemuck::cast(mask)
    }

    fn masked(&self, key: Key) -> [u64; 6] {
        let (words, mask) = (bytemuck::cast::<_, [u64; 6]>(key), self.mask());
        std::array::from_fn(|index| words[index] & mask[index])
    }

    pub fn covers(&self, packet: &Sampled) -> bool {
        self.masked(packet.key) == self.masked(self.example.key)
            && self.sizes.contains(&packet.size)
    }

    /// Whether both are aimed at the same place in the same way.
    pub fn resembles(&self, other: &Self) -> bool {
        self.covers(&other.example) || other.covers(&self.example)
    }

    /// The part of `clients` that a provider's filter would stop, by packets, by bytes or by sources.
    fn share_of(&self, clients: &VecDeque<Sampled>) -> f64 {
        // Such a filter knows no TTL. One that stops the SYNs of a connection stops all of it.
        let mut filter = self.clone();
        filter.fields.retain(|it| *it != Field::TTL);
        if self.fields.contains(&Field::TRAITS) && self.example.is_syn() {
            filter.fields.retain(|it| ![Field::TRAITS, Field::KIND].contains(it));
            filter.sizes = 0..=u32::MAX;
        }
        let stopped = Vec::from_iter(clients.iter().filter(|it| filter.covers(it)));
        if stopped.is_empty() {
            return 0.0;
        }
        let sources =
            |all: &[&Sampled]| HashSet::from_iter(all.iter().map(|it| it.key.src)).len() as f64;
        let by = |unit| weight_of(stopped.iter().copied(), unit) / weight_of(clients, unit);
        by(Unit::Packets)
            .max(by(Unit::Bits))
            .max(sources(&stopped) / sources(&Vec::from_iter(clients)))
    }

    /// Updates a signature that the kernel is using. A packet that sees it half written only gets
    /// another rank.
    pub fn write_to(&self, signature: &Signature, until: Ticks) {
        let words = self.mask().into_iter().chain(self.masked(self.example.key));
        let words = words.chain([*self.sizes.start(), *self.sizes.end()].map(u64::from));
        let places = signature.mask.iter().chain(&signature.value).chain(&signature.sizes);
        places.zip(words).for_each(|(place, word)| place.set(word));
        signature.group.set(self.example.group.into());
        signature.until.set(until);
    }

    /// `all` is the weight of all samples.
    pub fn report(&self, all: f64, clients: &VecDeque<Sampled>) -> SignatureReport {
        let key = &self.example.key;
        let common = |field| self.fields.contains(&field).then(|| key.optional(field)).flatten();
        let has = |bit| self.fields.contains(&Field::TRAITS) && key.get(Field::TRAITS) & bit != 0;
        let [src, dst] = [(key.src, self.prefix_lens[0]), (key.dst, self.prefix_lens[1])].map(
            |(address, len)| {
                net_at(key.get(Field::FAMILY), address, len).filter(|_| len > 0).map(Net)
            },
        );
        let (proto, size) = (common(Field::PROTO), [*self.sizes.start(), *self.sizes.end()]);
        let kind = proto.and(common(Field::KIND)).map(|it| it as u8);
        SignatureReport {
            src,
            dst,
            proto: proto.map(|number| Proto(number as u8)),
            sport: common(Field::SPORT).map(|it| it as u16),
            dport: common(Field::DPORT).map(|it| it as u16),
            tcp_syn: has(traits::OPENING_SYN),
            tcp_flags: kind.filter(|_| self.example.is_tcp()),
            icmp_type: kind.filter(|_| !self.example.is_tcp()),
            ttl: common(Field::TTL).map(|it| it as u8),
            fragment: has(traits::LATER_FRAGMENT),
            size,
            ip_size: size.map(|it| it.saturating_sub(self.example.link_header)),
            sources_repeat: self.example.group > 0,
            share: rounded(self.weight / all),
            clients_share: rounded(self.share_of(clients)),
        }
    }
}
