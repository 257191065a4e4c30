//! A 64-bit word that CPUs, and the daemon through `mmap`, share without a lock.

#[cfg(not(target_arch = "bpf"))]
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::{marker::PhantomData, sync::atomic::AtomicU64};

use bytemuck::{Pod, Zeroable};

#[repr(transparent)]
#[derive(Debug, Default)]
pub struct Word(AtomicU64);

// SAFETY: an atomic integer is valid for every bit pattern.
unsafe impl Zeroable for Word {}

impl Word {
    /// Tells whether this call was the one that replaced `expected`.
    pub fn replace(&self, expected: u64, new: u64) -> bool {
        self.compare_and_swap(expected, new) == expected
    }

    /// Starts to fetch its cache line. BPF has no instruction for that, but the CPU goes on past a load
    /// whose value nobody needs. So misses that start within a few hundred instructions take the time of one.
    pub fn prefetch(&self) {
        self.get();
    }

    /// Adds without a bus lock, which is exact only for a word that one CPU owns.
    pub fn add_unshared(&self, amount: u64) {
        self.set(self.get().wrapping_add(amount));
    }
}

#[cfg(not(target_arch = "bpf"))]
impl Word {
    pub fn get(&self) -> u64 {
        self.0.load(Acquire)
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, Release);
    }

    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    /// Leaves the lower half as it is, whoever changes that meanwhile.
    pub fn set_upper_half(&self, half: u32) {
        self.0.update(Relaxed, Relaxed, |word| u64::from(half) << 32 | word & 0xffff_ffff);
    }

    pub fn set_lower_half(&self, half: u32) {
        self.0.update(Release, Relaxed, |word| word >> 32 << 32 | u64::from(half));
    }

    /// Returns what the word held.
    pub fn fetch_add(&self, amount: u64) -> u64 {
        self.0.fetch_add(amount, Relaxed)
    }

    pub fn set_bits(&self, bits: u64) {
        self.0.fetch_or(bits, AcqRel);
    }

    /// Stores `new` if the word holds `expected`. Returns what it held.
    pub fn compare_and_swap(&self, expected: u64, new: u64) -> u64 {
        let (Ok(held) | Err(held)) = self.0.compare_exchange(expected, new, AcqRel, Acquire);
        held
    }
}

// BPF has the instructions for all of these, but `AtomicU64` does not reach them on that target.
#[cfg(target_arch = "bpf")]
impl Word {
    pub fn get(&self) -> u64 {
        // SAFETY: the pointer comes from an atomic, and an aligned BPF load is never torn.
        unsafe { self.0.as_ptr().read_volatile() }
    }

    pub fn set(&self, value: u64) {
        // SAFETY: as in `get`.
        unsafe { self.0.as_ptr().write_volatile(value) }
    }

    pub fn set_upper_half(&self, half: u32) {
        // SAFETY: as in `get`. The object is little-endian.
        unsafe { self.0.as_ptr().cast::<u32>().add(1).write_volatile(half) }
    }

    pub fn set_lower_half(&self, half: u32) {
        // SAFETY: as above.
        unsafe { self.0.as_ptr().cast::<u32>().write_volatile(half) }
    }

    pub fn add(&self, amount: u64) {
        use core::intrinsics::{AtomicOrdering::Relaxed, atomic_xadd};
        // SAFETY: the pointer comes from an atomic. The result must stay unused: LLVM compiles a
        // relaxed add to the instruction that does not fetch.
        unsafe { atomic_xadd::<_, _, { Relaxed }>(self.0.as_ptr(), amount) };
    }

    pub fn fetch_add(&self, amount: u64) -> u64 {
        use core::intrinsics::{AtomicOrdering::SeqCst, atomic_xadd};
        // SAFETY: the pointer comes from an atomic.
        unsafe { atomic_xadd::<_, _, { SeqCst }>(self.0.as_ptr(), amount) }
    }

    pub fn set_bits(&self, bits: u64) {
        use core::intrinsics::{AtomicOrdering::SeqCst, atomic_or};
        // SAFETY: the pointer comes from an atomic.
        unsafe { atomic_or::<_, _, { SeqCst }>(self.0.as_ptr(), bits) };
    }

    pub fn compare_and_swap(&self, expected: u64, new: u64) -> u64 {
        use core::intrinsics::{AtomicOrdering::SeqCst, atomic_cxchg};
        // SAFETY: the pointer comes from an atomic.
        unsafe { atomic_cxchg::<_, { SeqCst }, { SeqCst }>(self.0.as_ptr(), expected, new).0 }
    }
}

/// A record of eight bytes, which is read and written whole.
#[repr(transparent)]
#[derive(Debug, Default, Zeroable)]
pub struct Packed<T>(Word, PhantomData<T>);

impl<T: Pod> Packed<T> {
    pub fn prefetch(&self) {
        self.0.prefetch();
    }

    pub fn get(&self) -> T {
        bytemuck::cast(self.0.get())
    }

    pub fn set(&self, value: T) {
        self.0.set(bytemuck::cast(value));
    }

    /// Tells whether this call was the one that replaced `expected`.
    pub fn replace(&self, expected: T, new: T) -> bool {
        self.0.replace(bytemuck::cast(expected), bytemuck::cast(new))
    }
}

/// Hides a value from the optimiser. Unlike `black_box`, this needs no store to the stack.
pub fn opaque(value: usize) -> usize {
    #[cfg(target_arch = "bpf")]
    let mut value = value;
    #[cfg(target_arch = "bpf")]
    // SAFETY: it copies a register to itself.
    unsafe {
        core::arch::asm!("{0} = {0}", inout(reg) value, options(pure, nomem, nostack, preserves_flags));
    }
    value
}

/// Hides a value's range from the verifier. Paths that differ only in a range count as one, unless a
/// later branch is decided by it.
pub fn unbounded(value: u64) -> u64 {
    #[cfg(target_arch = "bpf")]
    let mut value = value;
    #[cfg(target_arch = "bpf")]
    // SAFETY: in BPF, a remainder by zero leaves the register as it is.
    unsafe {
        core::arch::asm!("{0} %= {1}", inout(reg) value, in(reg) 0_u64, options(pure, nomem, nostack, preserves_flags));
    }
    value
}
