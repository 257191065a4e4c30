//! Tells the daemon of each automatic ban, so that it need not search the table for new ones.

use aya_ebpf::{bindings::BPF_RB_NO_WAKEUP, btf_maps::RingBuf, macros::btf_map};
use shaper_common::abi::ban::{NEW_BANS_BYTES, Prefix};

/// A prefix, and its ban.
#[btf_map]
static NEW_BANS: RingBuf<[u64; 8], NEW_BANS_BYTES> = RingBuf::new();

/// Tells whether there was room.
pub fn report(prefix: &Prefix, &[since, until, rule, packets, bytes]: &[u64; 5]) -> bool {
    let Some(mut entry) = NEW_BANS.reserve(0) else { return false };
    let [head, high, low]: [u64; 3] = bytemuck::cast(*prefix);
    entry.write([head, high, low, since, until, rule, packets, bytes]);
    // The daemon looks at its own pace.
    entry.submit(BPF_RB_NO_WAKEUP.into());
    true
}
