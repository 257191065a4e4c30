//! An array in mapped memory: that of a BPF map, or an anonymous stand-in for one.

use std::{io, marker::PhantomData, ops::Deref, os::fd::AsFd, slice};

use aya::maps::MapData;
use bytemuck::Zeroable;
use memmap2::{MmapOptions, MmapRaw};
use shaper_common::{
    abi::{counters::Account, word::Word},
    flows::Set,
};

/// # Safety
/// The type must consist of [`Word`]s and nothing else.
pub unsafe trait Words: Zeroable {
    fn words(&self) -> &[Word] {
        // SAFETY: the trait's contract.
        unsafe { slice::from_raw_parts((&raw const *self).cast(), size_of::<Self>() / 8) }
    }

    fn copy_from(&self, other: &Self) {
        self.words().iter().zip(other.words()).for_each(|(to, from)| to.set(from.get()));
    }

    fn duplicate(&self) -> Self {
        let copy = Self::zeroed();
        copy.copy_from(self);
        copy
    }
}

// SAFETY: it is `repr(C)` and made of words, like those below.
unsafe impl Words for Account {}
// SAFETY: see above.
unsafe impl Words for shaper_common::bucket::Bucket {}
// SAFETY: see above.
unsafe impl<const LEN: usize> Words for [Word; LEN] {}
// SAFETY: see above.
unsafe impl Words for Set {}
// SAFETY: see above.
unsafe impl Words for shaper_common::quota::QuotaSet {}
// SAFETY: see above.
unsafe impl Words for shaper_common::quota::Usage {}

pub struct Region<T> {
    mapping: MmapRaw,
    len: usize,
    items: PhantomData<T>,
}

impl<T: Words> Region<T> {
    pub fn of_map(map: &MapData, len: usize) -> io::Result<Self> {
        let mapping = MmapOptions::new().len(len * size_of::<T>()).map_raw(&map.fd().as_fd())?;
        Ok(Self { mapping, len, items: PhantomData })
    }

    pub fn anonymous(len: usize) -> io::Result<Self> {
        let mapping = MmapOptions::new().len(len * size_of::<T>()).map_anon()?.into();
        Ok(Self { mapping, len, items: PhantomData })
    }
}

impl<T: Words> Deref for Region<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is page-aligned, holds `len` items and lives as long as `self`.
        unsafe { slice::from_raw_parts(self.mapping.as_ptr().cast(), self.len) }
    }
}
