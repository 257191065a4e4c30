//! Finds a flood's signature: the narrowest description that still fits a large part of the sampled
//! packets.

use std::ops::RangeInclusive;

use foldhash::HashMap;
use shaper_common::abi::{
    defence::{Sample, Signature},
    key::{Field, Key, family},
    time::Ticks,
};
use shaper_policy::syntax::{
    ranges::{halves, net_at, point_of, prefix_mask},
    values::{Net, Proto},
};

use crate::report::attacks::SignatureReport;

const FIELDS: [Field; 5] = [Field::FAMILY, Field::PROTO, Field::TRAITS, Field::SPORT, Field::DPORT];
/// A shorter prefix tells nothing about a flood.
const SHORTEST_PREFIX: u32 = 8;

#[derive(Clone, Copy)]
pub struct Sampled {
    pub key: Key,
    pub size: u32,
    pub is_returning: bool,
    pub taken_at: Ticks,
    /// What it costs the pool.
    pub weight: u64,
}

impl Sampled {
    /// Copies a sample out of the kernel's memory, and gives the slot of its pool too.
    pub fn read(sample: &Sample) -> (u32, Self) {
        let (about, taken_at) = (sample.about.get(), sample.taken_at.get());
        let (size, is_returning) =
            ((about % Sample::RETURNING) as u32, about & Sample::RETURNING != 0);
        (
            (about >> 32) as u32,
            Self { key: sample.key.get(), size, is_returning, taken_at, weight: 1 },
        )
    }
}

pub fn weight_of(packets: &[Sampled]) -> u64 {
    packets.iter().map(|it| it.weight).sum()
}

/// All that some packets have in common.
#[derive(Clone)]
pub struct Aggregate {
    example: Sampled,
    /// Of the source and the destination.
    prefix_lens: [u32; 2],
    fields: Vec<Field>,
    sizes: RangeInclusive<u32>,
    pub weight: u64,
}

fn ends(key: &Key) -> [u128; 2] {
    [key.src, key.dst].map(point_of)
}

impl Aggregate {
    /// Narrows the packets down one trait at a time, for as long as `least` of their weight is left.
    pub fn narrowest(packets: &[Sampled], least: u64) -> Option<Self> {
        let mut members = packets.to_vec();
        loop {
            let aggregate = Self::of(&members)?;
            let parts = aggregate.open_traits().map(|trait_of| heaviest_part(&members, trait_of));
            match parts.max_by_key(|part| weight_of(part)).filter(|part| weight_of(part) >= least) {
                Some(part) => members = part,
                None => return Some(aggregate),
            }
        }
    }

    fn of(packets: &[Sampled]) -> Option<Self> {
        let example = *packets.first()?;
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
        Some(Self { example, prefix_lens, fields, sizes, weight: weight_of(packets) })
    }

    /// The traits in which its packets still differ. That of an address is its next byte.
    fn open_traits(&self) -> impl Iterator<Item = Box<dyn Fn(&Sampled) -> u128>> {
        type Trait = Box<dyn Fn(&Sampled) -> u128>;
        let fields = FIELDS.into_iter().filter(|field| !self.fields.contains(field));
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

    pub fn is_returning(&self) -> bool {
        self.example.is_returning
    }

    /// Updates a signature that the kernel is using. A packet that sees it half written only gets
    /// another rank.
    pub fn write_to(&self, signature: &Signature, until: Ticks) {
        let words = self.mask().into_iter().chain(self.masked(self.example.key));
        let words = words.chain([*self.sizes.start(), *self.sizes.end()].map(u64::from));
        let places = signature.mask.iter().chain(&signature.value).chain(&signature.sizes);
        places.zip(words).for_each(|(place, word)| place.set(word));
        signature.returning.set(self.is_returning().into());
        signature.until.set(until);
    }

    /// `all` is the weight of all samples.
    pub fn report(&self, all: u64) -> SignatureReport {
        use shaper_common::abi::key::traits::{LATER_FRAGMENT, OPENING_SYN};
        let key = &self.example.key;
        let common = |field| self.fields.contains(&field).then(|| key.optional(field)).flatten();
        let has = |bit| self.fields.contains(&Field::TRAITS) && key.get(Field::TRAITS) & bit != 0;
        let [src, dst] = [(key.src, self.prefix_lens[0]), (key.dst, self.prefix_lens[1])].map(
            |(address, len)| {
                net_at(key.get(Field::FAMILY), address, len).filter(|_| len > 0).map(Net)
            },
        );
        SignatureReport {
            src,
            dst,
            proto: common(Field::PROTO).map(|number| Proto(number as u8)),
            sport: common(Field::SPORT),
            dport: common(Field::DPORT),
            tcp_syn: has(OPENING_SYN),
            fragment: has(LATER_FRAGMENT),
            size: [*self.sizes.start(), *self.sizes.end()],
            sources_repeat: self.is_returning(),
            share: (self.weight as f64 / all as f64 * 100.0).round() / 100.0,
        }
    }
}

/// The packets with the heaviest value of a trait. There are none if they all have one value.
fn heaviest_part(packets: &[Sampled], trait_of: impl Fn(&Sampled) -> u128) -> Vec<Sampled> {
    let mut weights = HashMap::<_, u64>::default();
    packets.iter().for_each(|it| *weights.entry(trait_of(it)).or_default() += it.weight);
    let heaviest = weights
        .iter()
        .max_by_key(|(value, weight)| (**weight, **value))
        .filter(|_| weights.len() > 1);
    packets
        .iter()
        .copied()
        .filter(|it| heaviest.is_some_and(|(value, _)| trait_of(it) == *value))
        .collect()
}
