//! A 64-bit word that CPUs, and the daemon through `mmap`, share without a lock.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytemuck::Zeroable;

#[repr(transparent)]
#[derive(Debug, Default)]
pub struct Word(AtomicU64);

// SAFETY: an atomic integer is valid for every bit pattern.
unsafe impl Zeroable for Word {}

impl Word {
    #[inline(always)]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline(always)]
    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    /// Adds without a bus lock, which is exact only for a word that one CPU owns.
    #[inline(always)]
    pub fn add_unshared(&self, amount: u64) {
        self.set(self.get().wrapping_add(amount));
    }
}

#[cfg(not(target_arch = "bpf"))]
impl Word {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    /// Stores `new` if the word holds `expected`. Returns what it held.
    #[inline]
    pub fn compare_and_swap(&self, expected: u64, new: u64) -> u64 {
        let (Ok(held) | Err(held)) = self.0.compare_exchange(expected, new, Relaxed, Relaxed);
        held
    }
}

// BPF has these instructions, but `AtomicU64` offers only load and store on that target.
#[cfg(target_arch = "bpf")]
impl Word {
    #[inline(always)]
    pub fn add(&self, amount: u64) {
        use core::intrinsics::{AtomicOrdering::Relaxed, atomic_xadd};
        // SAFETY: the pointer comes from an atomic. The result must stay unused: LLVM compiles a
        // relaxed add to the instruction that does not fetch.
        unsafe { atomic_xadd::<_, _, { Relaxed }>(self.0.as_ptr(), amount) };
    }

    #[inline(always)]
    pub fn compare_and_swap(&self, expected: u64, new: u64) -> u64 {
        use core::intrinsics::{AtomicOrdering::SeqCst, atomic_cxchg};
        // SAFETY: the pointer comes from an atomic.
        unsafe { atomic_cxchg::<_, { SeqCst }, { SeqCst }>(self.0.as_ptr(), expected, new).0 }
    }
}
