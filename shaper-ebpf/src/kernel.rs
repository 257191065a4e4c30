//! The maps, and the decision's clock and memory backed by them.
//!
//! Values are declared as plain words: the layouts belong to `shaper-common`, and BTF for atomics
//! would only give the kernel something to reject.

use core::{arch::asm, ffi::c_void};

use aya_ebpf::{
    Global,
    bindings::{BPF_F_INNER_MAP, BPF_F_MMAPABLE, BPF_F_NO_PREALLOC},
    btf_maps::{Array, ArrayOfMaps, HashMap},
    helpers::generated::{bpf_get_smp_processor_id, bpf_jiffies64, bpf_ktime_get_ns, bpf_loop},
    macros::btf_map,
};
use shaper_common::{
    abi::{
        compiled_policy::{BLOCKS_PER_PAGE, Block, Generation, Header, Image, MAX_IMAGE_PAGES},
        counters::{ACCOUNTS_PER_PAGE, Account, MAX_PAGES},
        key::Key,
        time::{TICKS_PER_NS, Ticks},
        word::Word,
    },
    classify::{self, Answer, Match, MatchCache},
    decide::{Machine, Notice, Topic},
    flows::{Set, Tag},
    quota::QuotaSet,
};

const MAPPED: usize = BPF_F_MMAPABLE as usize;
const ANY_LENGTH: usize = BPF_F_INNER_MAP as usize;
const SIZED_BY_LOADER: usize = 1;
const MAX_INTERFACES: usize = 1 << 14;

type ImagePage = Array<Block, { BLOCKS_PER_PAGE as usize }, MAPPED>;
type AccountPage = Array<[u64; size_of::<Account>() / 8], { ACCOUNTS_PER_PAGE as usize }, MAPPED>;
type QuotaTable = Array<[u64; size_of::<QuotaSet>() / 8], 1, { MAPPED | ANY_LENGTH }>;

#[btf_map]
static GENERATION: Array<u64, 1> = Array::new();
/// In pages, since a lookup in a map of any length is a call.
#[btf_map]
static IMAGES: ArrayOfMaps<ImagePage, { MAX_IMAGE_PAGES as usize }> = ArrayOfMaps::new();
#[btf_map]
static ACCOUNTS: ArrayOfMaps<AccountPage, { MAX_PAGES as usize }> = ArrayOfMaps::new();
/// By the order of their size. A table is made when a policy first needs it.
#[btf_map]
static QUOTAS: ArrayOfMaps<QuotaTable, 32> = ArrayOfMaps::new();
#[btf_map]
static FLOWS: Array<[u64; size_of::<Set>() / 8], SIZED_BY_LOADER, MAPPED> = Array::new();
#[btf_map]
static MEMOS: Array<[u64; size_of::<MatchCache>() / 8], SIZED_BY_LOADER, MAPPED> = Array::new();
#[btf_map]
static INTERFACES: HashMap<u32, u32, MAX_INTERFACES, { BPF_F_NO_PREALLOC as usize }> =
    HashMap::new();

/// The lengths of `FLOWS` and `MEMOS`. They belong to the programs and not to the policy, so that a
/// take-over can change them while old and new programs run side by side.
#[unsafe(no_mangle)]
static SET_COUNT: Global<u32> = Global::new(1);
#[unsafe(no_mangle)]
static MEMO_COUNT: Global<u32> = Global::new(1);

/// A tick of the kernel, and a time that was read during it.
#[btf_map]
static LAST_READING: Array<[u64; 2], 1> = Array::new();

/// Tests set the time here. Unless the loader asks for that, the verifier removes the branch.
#[btf_map]
static CLOCK_NS: Array<u64, 1> = Array::new();
#[unsafe(no_mangle)]
static USE_TEST_CLOCK: Global<u8> = Global::new(0);

#[derive(Default)]
pub struct Kernel<const STAGES: bool> {
    /// From a search that was made beforehand.
    pub answer: Answer,
}

/// Stays valid until the program returns, even if the daemon swaps in another.
#[inline(always)]
pub fn image() -> Option<KernelImage> {
    // SAFETY: the pointer is a map value.
    let generation = unsafe { GENERATION.get_ptr(0)?.read_volatile() };
    (generation != 0).then_some(KernelImage(Generation(generation)))
}

/// # Safety
/// `T` must consist of atomic words only.
#[inline(always)]
#[expect(clippy::pointers_in_nomem_asm_block, reason = "nothing is read through it")]
pub unsafe fn shared<T, const WORDS: usize>(
    value: Option<*mut [u64; WORDS]>,
) -> Option<&'static T> {
    const { assert!(size_of::<T>() == WORDS * 8) };
    let mut words = value?;
    // SAFETY: the sizes agree, and a map value outlives the program's run. The assembly does nothing. It
    // keeps LLVM from adding a field's offset ahead of the check for null, which Linux 6.1 refuses.
    unsafe {
        asm!("{0} = {0}", inout(reg) words, options(nomem, nostack, preserves_flags));
        Some(&*words.cast())
    }
}

#[inline(always)]
fn time(real_ns: impl FnOnce() -> u64) -> Ticks {
    let ns =
        if USE_TEST_CLOCK.load() == 0 { real_ns() } else { CLOCK_NS.get(0).map_or(0, |ns| *ns) };
    ns * TICKS_PER_NS
}

/// The kernel has a coarse clock too, but that takes three calls, and the count of ticks takes none.
#[inline(always)]
fn coarse_ns() -> u64 {
    // SAFETY: it is two atomic words, and the helpers take no arguments.
    unsafe {
        let Some([tick, ns]) = shared::<[Word; 2], _>(LAST_READING.get_ptr_mut(0)) else {
            return 0;
        };
        let this_tick = bpf_jiffies64();
        if tick.get() != this_tick {
            ns.set(bpf_ktime_get_ns());
            tick.set(this_tick);
        }
        ns.get()
    }
}

impl<const STAGES: bool> Machine for Kernel<STAGES> {
    const HAS_STAGES: bool = STAGES;

    #[inline(always)]
    fn now(&self) -> Ticks {
        // SAFETY: the helper takes no arguments.
        time(|| unsafe { bpf_ktime_get_ns() })
    }

    #[inline(always)]
    fn lately(&self) -> Ticks {
        time(coarse_ns)
    }

    #[inline(always)]
    fn notify(&self, topic: Topic, notice: impl FnOnce() -> Notice) {
        crate::notices::send(topic, self.lately(), notice);
    }

    #[inline(always)]
    fn shelf(&self, order: u32, index: u32) -> Option<&QuotaSet> {
        // SAFETY: a shelf is atomic words.
        unsafe { shared(QUOTAS.get(order)?.get_ptr_mut(index)) }
    }

    #[inline(always)]
    fn cpu(&self) -> u32 {
        // SAFETY: the helper takes no arguments.
        unsafe { bpf_get_smp_processor_id() }
    }

    #[inline(always)]
    fn set(&self, tag: Tag) -> Option<&Set> {
        // SAFETY: a set is atomic words.
        unsafe { shared(FLOWS.get_ptr_mut(tag.set_among(SET_COUNT.load()))) }
    }

    #[inline(always)]
    fn account(&self, index: u32) -> Option<&Account> {
        let page = ACCOUNTS.get(index / ACCOUNTS_PER_PAGE)?;
        // SAFETY: an account is atomic words.
        unsafe { shared(page.get_ptr_mut(index % ACCOUNTS_PER_PAGE)) }
    }

    #[inline(always)]
    fn memo(&self, hash: u64) -> Option<&MatchCache> {
        // SAFETY: a memo is atomic words.
        unsafe { shared(MEMOS.get_ptr_mut(MatchCache::index(hash, MEMO_COUNT.load()))) }
    }

    #[inline(always)]
    fn interface_id(&self, index: u32) -> u32 {
        // SAFETY: the value is copied at once, and RCU keeps it alive until then.
        unsafe { INTERFACES.get(index) }.map_or(0, |id| *id)
    }

    #[inline(always)]
    fn search(
        &self,
        image: impl Image,
        header: &Header,
        key: &Key,
        question: u64,
    ) -> Option<Match> {
        if STAGES { self.answer.to(question) } else { Some(classify::search(image, header, key)) }
    }
}

#[derive(Clone, Copy)]
pub struct KernelImage(Generation);

impl Image for KernelImage {
    #[inline(always)]
    fn block(&self, index: u32) -> Option<&Block> {
        let (page, offset) = self.0.place_of(index);
        IMAGES.get(page)?.get(offset)
    }

    #[inline(always)]
    fn repeat(times: u32, step: impl FnMut(u32) -> bool) {
        bounded_loop(times, step);
    }
}

#[inline(always)]
fn bounded_loop<F: FnMut(u32) -> bool>(times: u32, mut step: F) {
    extern "C" fn callback<F: FnMut(u32) -> bool>(index: u32, step: &mut F) -> i64 {
        const GO_ON: i64 = 0;
        const STOP: i64 = 1;
        if step(index) { GO_ON } else { STOP }
    }
    // SAFETY: the kernel calls `callback` with the pointer to `step`, and only during this call.
    unsafe { bpf_loop(times, callback::<F> as *mut c_void, (&raw mut step).cast(), 0) };
}
