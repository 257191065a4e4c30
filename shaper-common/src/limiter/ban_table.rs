//! Finds the ban on an address: one lookup in a hash map for each length of prefix that is in use.
//!
//! A lookup among a million bans is several misses of the cache, and a flood comes mostly from
//! addresses that have none. So a Bloom filter answers first, from one word. Bits cannot be taken out
//! of it, so it has two copies: the daemon rebuilds one while packets read the other.

use crate::{
    abi::{
        ban::{BanIndex, Origin, Prefix},
        key::{Field, Key, family},
    },
    machine::Machine,
    parse::Packet,
};

impl Prefix {
    /// That of a packet's source.
    pub fn of_source(key: &Key, len: u32) -> Self {
        Self { family: key.get(Field::FAMILY) as u32, len, address: key.src }.shortened(len)
    }

    pub fn shortened(self, len: u32) -> Self {
        let mask = |bits: u32| !u64::MAX.unbounded_shr(bits);
        let [high, low] = self.address;
        Self { len, address: [high & mask(len), low & mask(len.saturating_sub(64))], ..self }
    }

    /// Its word and its bit in [`BanIndex::lengths`].
    pub fn place(&self) -> (usize, u64) {
        let word =
            if u64::from(self.family) == family::V4 { 0 } else { 1 + usize::from(self.len > 64) };
        (word, 1 << (self.len.wrapping_neg() % 64))
    }
}

impl BanIndex {
    pub fn is_empty(&self) -> bool {
        self.marks[0].get() | self.marks[1].get() == 0
    }

    /// Makes packets look for a ban that has been added.
    pub fn announce(&self, origin: Origin, prefix: &Prefix) {
        let (word, bit) = prefix.place();
        self.lengths[origin as usize][word % 3].set_bits(bit);
        self.marks[origin as usize].add(1);
    }
}

/// Adds an automatic ban from the words of a [`Ban`](crate::abi::ban::Ban), and tells whether there was room.
pub fn add(machine: &impl Machine, prefix: &Prefix, ban: [u64; 5]) -> bool {
    if !machine.add_ban(prefix, ban) {
        return false;
    }
    for copy in 0..2 {
        let (index, bits) = prefix.in_filter(copy);
        machine.ban_filter(Origin::Automatic, index).inspect(|word| word.set_bits(bits));
    }
    machine.host_state().inspect(|host| host.bans.announce(Origin::Automatic, prefix));
    true
}

/// Finds the longest ban of one origin that is in force on a packet's source, and counts the packet there.
pub fn enforce<M: Machine>(
    machine: &M,
    origin: Origin,
    packet: &Packet,
    found: &mut Prefix,
) -> bool {
    let Some(host) = machine.host_state() else { return false };
    let [v4, high, low] = &host.bans.lengths[origin as usize];
    let mut lengths = match packet.key.get(Field::FAMILY) {
        family::V4 => u128::from(v4.get()) << 64,
        family::V6 => u128::from(high.get()) << 64 | u128::from(low.get()),
        _ => 0,
    };
    if lengths == 0 {
        return false;
    }
    // Most tables have one length, and are spared the calls of a loop.
    let copy = host.bans.filters[origin as usize].get();
    let mut is_banned = try_longest(machine, (origin, copy), &mut lengths, packet, found);
    if !is_banned && lengths != 0 {
        let (is_banned, lengths) = (&mut is_banned, &mut lengths);
        M::repeat(u128::BITS, move |_| {
            *is_banned = try_longest(machine, (origin, copy), lengths, packet, found);
            !*is_banned && *lengths != 0
        });
    }
    is_banned
}

/// Takes the longest out of `lengths`, and looks for a ban of that length.
fn try_longest(
    machine: &impl Machine,
    (origin, copy_of_filter): (Origin, u64),
    lengths: &mut u128,
    packet: &Packet,
    found: &mut Prefix,
) -> bool {
    // This counts the trailing zeros, for which BPF has no instruction.
    let shorter_by = core::hint::black_box(!*lengths & lengths.wrapping_sub(1)).count_ones();
    *lengths &= lengths.wrapping_sub(1);
    *found = Prefix::of_source(&packet.key, u128::BITS - shorter_by);
    let (index, bits) = found.in_filter(copy_of_filter);
    if machine.ban_filter(origin, index).is_none_or(|word| word.get() & bits == bits)
        && let Some(ban) = machine.ban(origin, found)
        && machine.now() < ban.until.get()
    {
        ban.dropped.add(packet.segments.into(), packet.bytes.into());
        return true;
    }
    false
}
