//! Sends notices to the daemon, so few that a flood of packets cannot become a flood of them.

use aya_ebpf::{
    btf_maps::{Array, RingBuf},
    macros::btf_map,
};
use shaper_common::abi::{
    notice::{Notice, Topic},
    time::{TICKS_PER_SECOND, Ticks},
    word::Word,
};

use crate::records::shared;

const PER_SECOND: u64 = 100;

#[btf_map]
static NOTICES: RingBuf<[u64; size_of::<Notice>() / 8], { 64 << 10 }> = RingBuf::new();
/// For each topic: when its own leaky bucket will be empty, and how many notices were lost.
#[btf_map]
static NOTICE_BUDGETS: Array<[u64; 2], { Topic::ALL.len() }> = Array::new();

pub fn send(topic: Topic, now: Ticks, notice: impl FnOnce() -> Notice) {
    // SAFETY: it is two atomic words.
    let budget: Option<&[Word; 2]> = unsafe { shared(NOTICE_BUDGETS.get_ptr_mut(topic as u32)) };
    let Some([empty_at, lost]) = budget else { return };
    let start = empty_at.get().max(now);
    if start < now + TICKS_PER_SECOND
        && let Some(mut entry) = NOTICES.reserve(0)
    {
        empty_at.set(start + TICKS_PER_SECOND / PER_SECOND);
        entry.write(bytemuck::cast(notice()));
        entry.submit(0);
    } else {
        lost.add(1);
    }
}
