//! What rules can ask about a packet, packed into six words so that it masks and hashes quickly.

use bytemuck::{Pod, Zeroable};

use super::side::Direction;

/// An address as a big-endian number in two halves, high first. IPv4 fills the top 32 bits, so
/// prefixes and order work alike in both families.
pub type Address = [u64; 2];

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Key {
    pub src: Address,
    pub dst: Address,
    /// The [`Field`]s.
    pub fields: [u64; 2],
}

/// A bit field of a [`Key`].
///
/// Where a packet may lack the field, its top bit tells that it is there. So port 0 differs from no
/// port, and no condition can match a field that is not there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    word: usize,
    shift: u32,
    bits: u32,
}

impl Field {
    pub const SPORT: Self = Self::new(0, 0, 17);
    pub const DPORT: Self = Self::new(0, 17, 17);
    pub const PROTO: Self = Self::new(0, 34, 9);
    pub const VLAN: Self = Self::new(0, 43, 13);
    /// One of [`family`].
    pub const FAMILY: Self = Self::new(0, 56, 2);
    /// Any of [`traits`].
    pub const TRAITS: Self = Self::new(0, 58, 3);
    /// In a flow's key only: [`Self::INTERFACE`] holds a tunnel's id.
    pub const HAS_VNI: Self = Self::new(0, 61, 1);
    /// The interface's index in a packet. A flow's key has the id of its name instead, or that of a
    /// cgroup's path or of a tunnel, as its rule asks.
    pub const INTERFACE: Self = Self::new(1, 0, 32);
    pub const DSCP: Self = Self::new(1, 32, 7);
    /// In the flow table only: some bits of the id of the flow's rule.
    pub const OWNER: Self = Self::new(1, 39, 25);
    /// In a packet's key only, as is the next: the TTL or the hop limit.
    pub const TTL: Self = Self::new(1, 39, 9);
    /// The flags of TCP, or the type of ICMP.
    pub const KIND: Self = Self::new(1, 48, 9);

    /// The value of a protocol, a port or a kind that is there, but lies in another fragment.
    pub const UNREAD: u64 = 1;

    const fn new(word: usize, shift: u32, bits: u32) -> Self {
        Self { word, shift, bits }
    }

    pub const fn all_ones(self) -> u64 {
        (1 << self.bits) - 1
    }

    /// How an optional field stores `value`.
    pub const fn present(self, value: u64) -> u64 {
        1 << (self.bits - 1) | value
    }
}

pub mod family {
    /// The IP header could not be read.
    pub const UNKNOWN: u64 = 0;
    pub const V4: u64 = 1;
    pub const V6: u64 = 2;
}

pub mod traits {
    pub const OPENING_SYN: u64 = 1;
    pub const LATER_FRAGMENT: u64 = 2;
    pub const EGRESS: u64 = 4;
}

impl Key {
    pub const fn get(&self, field: Field) -> u64 {
        (self.fields[field.word] >> field.shift) & field.all_ones()
    }

    pub const fn optional(&self, field: Field) -> Option<u64> {
        self.get(field).checked_sub(field.present(0))
    }

    /// Sets `bits` in the field, beside those that are set already.
    pub const fn mark(&mut self, field: Field, bits: u64) {
        self.fields[field.word] |= bits << field.shift;
    }

    /// Fills an optional field that was absent.
    pub const fn fill(&mut self, field: Field, value: u64) {
        self.mark(field, field.present(value));
    }

    pub const fn replace(&mut self, field: Field, value: u64) {
        self.fields[field.word] &= !(field.all_ones() << field.shift);
        self.mark(field, value);
    }

    pub const fn is_egress(&self) -> bool {
        self.get(Field::TRAITS) & traits::EGRESS != 0
    }

    pub const fn direction(&self) -> Direction {
        Direction::from_bit(self.is_egress() as u32)
    }

    pub const fn is_later_fragment(&self) -> bool {
        self.get(Field::TRAITS) & traits::LATER_FRAGMENT != 0
    }

    pub const fn has_ports(&self) -> bool {
        self.optional(Field::DPORT).is_some()
    }

    pub const fn is_v6(&self) -> bool {
        self.get(Field::FAMILY) & family::V6 != 0
    }
}

/// The parts of a [`Key`] that matter to someone.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Mask {
    /// Source above destination.
    pub v4: u64,
    pub fields: [u64; 2],
    pub src6: Address,
    pub dst6: Address,
}

impl Mask {
    /// Both addresses, whole.
    pub const ADDRESSES: Self = {
        let mut mask = Self { v4: !0, fields: [0; 2], src6: [!0; 2], dst6: [!0; 2] };
        mask.keep(Field::FAMILY);
        mask
    };

    /// With the protocol and both ports.
    pub const FLOW: Self = Self::ADDRESSES.and(Field::PROTO).and(Field::SPORT).and(Field::DPORT);

    pub const fn and(mut self, field: Field) -> Self {
        self.keep(field);
        self
    }

    pub const fn keep(&mut self, field: Field) {
        self.fields[field.word] |= field.all_ones() << field.shift;
    }

    pub const fn keeps(&self, field: Field) -> bool {
        self.fields[field.word] & (1 << field.shift) != 0
    }

    /// Whether it tells one host from another. In IPv6 a host may have a whole /64.
    pub const fn keeps_source(&self) -> bool {
        self.v4 >> 32 == u32::MAX as u64 && self.src6[0] == u64::MAX
    }

    pub fn apply(&self, key: &Key) -> Key {
        let both = |a: [u64; 2], b: [u64; 2]| [a[0] & b[0], a[1] & b[1]];
        let (src, dst) = if key.is_v6() {
            (both(key.src, self.src6), both(key.dst, self.dst6))
        } else {
            ([key.src[0] & self.v4, 0], [key.dst[0] & self.v4 << 32, 0])
        };
        Key { src, dst, fields: both(key.fields, self.fields) }
    }
}

/// The random key of the hash. Without it a sender cannot aim at another's slot.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Secret(pub [[u64; 2]; 6]);

impl Secret {
    /// Hashes `mask.apply(key)`, well enough for the 64 bits to stand in for it.
    ///
    /// This is pair-multiply hashing: one multiplication for eight bytes, none waiting for another.
    /// A mask that keeps any address keeps [`Field::FAMILY`] too, which selects the words to read.
    pub fn hash(&self, key: &Key, mask: &Mask, salt: u64) -> u64 {
        let term = |word: u64, [a, b]: [u64; 2]| {
            (word >> 32).wrapping_add(a).wrapping_mul(word.wrapping_add(b))
        };
        let [s0, s1, s2, s3, s4, s5] = &self.0;
        let fields = key.fields[0] & mask.fields[0];
        let addresses = if (Key { fields: [fields, 0], ..*key }).is_v6() {
            term(key.src[0] & mask.src6[0], *s2)
                .wrapping_add(term(key.src[1] & mask.src6[1], *s3))
                .wrapping_add(term(key.dst[0] & mask.dst6[0], *s4))
                .wrapping_add(term(key.dst[1] & mask.dst6[1], *s5))
        } else {
            term((key.src[0] | key.dst[0] >> 32) & mask.v4, *s2)
        };
        let rest = term(fields, *s0).wrapping_add(term(key.fields[1] & mask.fields[1], *s1));
        scramble(addresses.wrapping_add(rest).wrapping_add(salt))
    }
}

/// A bijection that lets every bit of the input reach both ends of the output.
pub fn scramble(x: u64) -> u64 {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    let x = (x ^ x >> 32).wrapping_mul(GOLDEN_RATIO);
    x ^ x >> 32
}
