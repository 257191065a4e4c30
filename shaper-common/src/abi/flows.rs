//! The records of the flow table.

use bytemuck::Zeroable;

use super::{
    bucket::Bucket,
    key::{Field, Key},
    word::Word,
};

pub const WAYS: usize = 4;

#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct Set {
    pub buckets: [Bucket; WAYS],
    /// Written once for a flow, and read only by the daemon.
    pub labels: [Label; WAYS],
}

/// The [`Key`] that a tag stands for.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct Label([Word; 6]);

impl Label {
    pub fn set(&self, key: &Key) {
        let words: &[u64; 6] = bytemuck::cast_ref(key);
        for (word, value) in self.0.iter().zip(words) {
            word.set(*value);
        }
    }

    pub fn prefetch(&self) {
        self.0[0].prefetch();
    }

    pub fn field(&self, field: Field) -> u64 {
        Key { fields: [self.0[4].get(), self.0[5].get()], ..Key::default() }.get(field)
    }

    /// May be torn or stale: it is to be trusted only if it hashes to the bucket's tag.
    pub fn get(&self) -> Key {
        bytemuck::cast(self.0.each_ref().map(Word::get))
    }
}

/// The identity of a flow under a rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tag(pub u64);

impl Tag {
    pub fn new(hash: u64, observing: bool) -> Self {
        Self(hash & !1 | u64::from(observing))
    }

    pub fn set_among(self, sets: u32) -> u32 {
        (((self.0 >> 32) * u64::from(sets)) >> 32) as u32
    }

    /// The slots in the order they are tried. Most flows sit in the first and touch one cache line.
    pub fn way(self, attempt: usize) -> usize {
        ((self.0 >> 1) as usize + attempt) % WAYS
    }

    pub fn is_observing(self) -> bool {
        self.0 & 1 != 0
    }
}
