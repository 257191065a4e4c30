//! Finds the ban on an address: one lookup in a hash map for each length of prefix that is in use.
//!
//! A lookup among a million bans is several misses of the cache, and a flood comes mostly from
//! addresses that have none. So a Bloom filter answers first, from one word. Bits cannot be taken out
//! of it, so it has two copies: the daemon rebuilds one while packets read the other.

use crate::{
    abi::{
        ban::{Ban, BanIndex, Network, Origin, Prefix},
        key::{Field, Key, family},
    },
    features::Features,
    machine::Machine,
    parse::{Packet, Vni},
    stages::job::Job,
};

impl Network {
    /// That of a packet. A tunnel's id goes first, since the VLAN then only carries the tunnel.
    pub fn of(machine: &impl Machine, job: &Job) -> Self {
        let (key, has_metadata) = (&job.packet.key, machine.features().has(Features::METADATA));
        if has_metadata && job.metadata.vni != Vni::NONE {
            return Self { kind: Self::VNI, id: job.metadata.vni.0 as u32 };
        }
        let interface = if has_metadata { job.interface } else { key.get(Field::INTERFACE) as u32 };
        if let Some(network) = machine.network_of(interface) {
            return *network;
        }
        match key.optional(Field::VLAN) {
            // A tag with the id 0 only gives a priority.
            None | Some(0) => Self::UNTAGGED,
            Some(id) => Self { kind: Self::VLAN, id: id as u32 },
        }
    }

    /// Tells it from the others in a hash, and is zero for untagged packets.
    pub fn salt(self) -> u64 {
        u64::from(self.kind ^ Self::UNTAGGED.kind) << 32 | u64::from(self.id)
    }
}

impl Prefix {
    /// That of a packet's source, in all networks.
    pub fn of_source(key: &Key, len: u16) -> Self {
        Self::new(key.get(Field::FAMILY), key.src, len).shortened(len)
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

    pub fn has(&self, origin: Origin) -> bool {
        self.marks[origin as usize].get() != 0
    }

    /// Makes packets look for a ban that has been added.
    pub fn announce(&self, origin: Origin, prefix: &Prefix) {
        let (word, bit) = prefix.place();
        self.lengths[origin as usize][word % 3].set_bits(bit);
        self.marks[origin as usize].add(1);
    }
}

/// Adds an automatic ban from the words of a [`Ban`], and tells whether there was room.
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
pub fn enforce<M: Machine>(machine: &M, origin: Origin, job: &mut Job) -> bool {
    let Some(host) = machine.host_state() else { return false };
    let [v4, high, low] = &host.bans.lengths[origin as usize];
    let mut lengths = match job.packet.key.get(Field::FAMILY) {
        family::V4 => u128::from(v4.get()) << 64,
        family::V6 => u128::from(high.get()) << 64 | u128::from(low.get()),
        _ => 0,
    };
    if lengths == 0 {
        return false;
    }
    // Most tables have one length, and are spared the calls of a loop.
    let copy = host.bans.filters[origin as usize].get();
    let mut is_banned = try_longest(machine, (origin, copy), &mut lengths, job);
    if !is_banned && lengths != 0 {
        let (is_banned, lengths) = (&mut is_banned, &mut lengths);
        M::repeat(u128::BITS, move |_| {
            *is_banned = try_longest(machine, (origin, copy), lengths, job);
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
    job: &mut Job,
) -> bool {
    // This counts the trailing zeros, for which BPF has no instruction.
    let shorter_by = core::hint::black_box(!*lengths & lengths.wrapping_sub(1)).count_ones();
    *lengths &= lengths.wrapping_sub(1);
    job.banned = Prefix::of_source(&job.packet.key, (u128::BITS - shorter_by) as u16);
    let score = &mut job.ban_filter_scores[origin as usize];
    if score.is_worth_asking() {
        let (index, bits) = job.banned.in_filter(copy_of_filter);
        let word = machine.ban_filter(origin, index);
        let is_ruled_out = word.is_some_and(|word| word.get() & bits != bits);
        score.note(is_ruled_out);
        if is_ruled_out {
            return false;
        }
    }
    if origin == Origin::Automatic {
        job.banned = job.banned.within(Network::of(machine, job));
        if charge(machine, origin, job) {
            return true;
        }
        job.banned = job.banned.within(Network::ALL);
    }
    charge(machine, origin, job)
}

/// Counts the packet for the ban on [`Job::banned`], and tells whether one is in force.
pub fn charge(machine: &impl Machine, origin: Origin, job: &Job) -> bool {
    if let Some(ban) = machine.ban(origin, &job.banned)
        && let until = ban.until.get()
        // A reading of the clock waits for all loads before it.
        && (until == Ban::FOREVER || machine.now() < until)
    {
        // That may yet be spared.
        if !job.packet.is(Packet::NEIGHBOUR_DISCOVERY) {
            ban.dropped.add(job.packet.segments.into(), job.packet.bytes.into());
        }
        return true;
    }
    false
}
