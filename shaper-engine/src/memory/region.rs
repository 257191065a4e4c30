//! An array in mapped memory: that of a BPF map, or an anonymous stand-in for one.

use std::{
    io,
    marker::PhantomData,
    ops::{Deref, Index},
    os::fd::AsFd,
    slice,
    sync::Arc,
};

use bytemuck::Zeroable;
use memmap2::{MmapOptions, MmapRaw};
use shaper_common::{
    abi::{
        ban::Ban,
        bucket::Bucket,
        connection::ConnectionSet,
        counters::CounterLine,
        cpu::CpuState,
        defence::{Defender, FloodTables, Gauge, SourceSet},
        flows::Set,
        measurement::Ring,
        quota::{QuotaSet, Usage},
        state::{FragmentSlot, HostState, NodeSet, PoolState, RuleState},
        word::Word,
    },
    bypass::BypassTable,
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

macro_rules! made_of_words {
    ($($record:ty),*) => {$(
        // SAFETY: it is `repr(C)` and made of words, as the tests of `abi` hold.
        unsafe impl Words for $record {}
    )*};
}

made_of_words!(
    Ban,
    Bucket,
    BypassTable,
    ConnectionSet,
    CounterLine,
    CpuState,
    Defender,
    FloodTables,
    FragmentSlot,
    Gauge,
    HostState,
    NodeSet,
    PoolState,
    QuotaSet,
    Ring,
    RuleState,
    Set,
    SourceSet,
    Usage,
    Word
);
// SAFETY: it is an array of words.
unsafe impl<const LEN: usize> Words for [Word; LEN] {}

pub struct Region<T> {
    mapping: MmapRaw,
    len: usize,
    items: PhantomData<T>,
}

impl<T: Words> Region<T> {
    pub fn of_map(map: impl AsFd, len: usize) -> io::Result<Self> {
        let mapping = MmapOptions::new().len(len * size_of::<T>()).map_raw(&map.as_fd())?;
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

/// An array of regions of one length. A clone shares them.
pub struct Paged<T> {
    pub pages: Vec<Arc<Region<T>>>,
    per_page: u32,
}

impl<T> Clone for Paged<T> {
    fn clone(&self) -> Self {
        Self { pages: self.pages.clone(), per_page: self.per_page }
    }
}

impl<T: Words> Paged<T> {
    pub fn new(per_page: u32) -> Self {
        Self { pages: Vec::new(), per_page }
    }

    pub fn anonymous(per_page: u32, len: u32) -> io::Result<Self> {
        let pages =
            (0..len.div_ceil(per_page)).map(|_| Region::anonymous(per_page as usize).map(Arc::new));
        Ok(Self { pages: pages.collect::<Result<_, _>>()?, per_page })
    }

    pub fn per_page(&self) -> u32 {
        self.per_page
    }

    pub fn get(&self, index: u32) -> Option<&T> {
        self.pages.get((index / self.per_page) as usize)?.get((index % self.per_page) as usize)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.pages.iter().flat_map(|page| page.iter())
    }
}

impl<T: Words> Index<u32> for Paged<T> {
    type Output = T;

    fn index(&self, index: u32) -> &T {
        self.get(index).expect("a slot has its page")
    }
}
