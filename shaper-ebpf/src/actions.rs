//! What is done to a packet that passes: an ECN mark, a receipt, and a time to leave.

use aya_ebpf::{
    bindings::{__sk_buff, BPF_F_RECOMPUTE_CSUM},
    helpers::generated::{bpf_skb_set_tstamp, bpf_skb_store_bytes, bpf_xdp_store_bytes},
};
use shaper_common::{limiter::codel, parse::Packet};

use crate::context::{Context, Tc, Xdp};

const MONOTONIC: u8 = 1;
/// In `tc_index`: the packet is to take a detour through the IFB. The first release's mark, 0x5348, has
/// this bit too, so none is lost in an upgrade. The others hold the receipt of the rule that has charged it.
const DIVERT: u32 = 0x4000;

type IpHeader = [u8; 12];

#[inline(always)]
fn marked_header(context: impl Context, packet: &Packet) -> Option<IpHeader> {
    let mut header = IpHeader::default();
    // SAFETY: the length is that of `header`.
    let is_read = unsafe {
        context.copy(
            packet.ip_offset.into(),
            header.as_mut_ptr().cast(),
            size_of::<IpHeader>() as u32,
        )
    };
    codel::mark(&mut header);
    is_read.then_some(header)
}

impl Xdp {
    #[inline(always)]
    pub fn mark(self, packet: &Packet) {
        let Some(mut header) = marked_header(self, packet) else { return };
        // SAFETY: the length is that of `header`.
        unsafe {
            bpf_xdp_store_bytes(
                self.0,
                packet.ip_offset.into(),
                header.as_mut_ptr().cast(),
                header.len() as u32,
            )
        };
    }
}

impl Tc {
    #[inline(always)]
    pub fn mark(self, packet: &Packet) {
        let Some(header) = marked_header(self, packet) else { return };
        let (offset, flags) = (packet.ip_offset.into(), BPF_F_RECOMPUTE_CSUM.into());
        // SAFETY: the length is that of `header`.
        unsafe {
            bpf_skb_store_bytes(
                self.skb,
                offset,
                header.as_ptr().cast(),
                header.len() as u32,
                flags,
            )
        };
    }

    #[inline(always)]
    pub fn receipt(self) -> u16 {
        let index = index(self.skb);
        ((index % DIVERT) | (index >> 1 & DIVERT)) as u16
    }

    #[inline(always)]
    pub fn leave_receipt(self, receipt: u16) {
        let receipt = u32::from(receipt);
        set_index(self.skb, (receipt % DIVERT) | (receipt & DIVERT) << 1);
    }

    /// Has `fq` hold the packet, here or on the IFB. A later time that its sender has set stays.
    #[inline(always)]
    pub fn hold_until(self, ns: u64) {
        let skb = self.skb;
        // SAFETY: the pointer is the program's context, whose fields are read and written whole.
        unsafe {
            let is_paced = (&raw const (*skb).tstamp_type).read_volatile() == MONOTONIC;
            let ns = if is_paced { ns.max((&raw const (*skb).tstamp).read_volatile()) } else { ns };
            // The helper refuses PPPoE and stacked tags. A time of no kind does for `fq`, but would
            // not survive the way to the IFB.
            let is_stamped = bpf_skb_set_tstamp(skb, ns, MONOTONIC.into()) == 0;
            if self.egress && !is_stamped {
                (&raw mut (*skb).tstamp).write_volatile(ns);
            } else if !self.egress && is_stamped {
                set_index(skb, index(skb) | DIVERT);
            }
        }
    }
}

/// Tells whether [`Tc::hold_until`] has asked for the detour, and forgets that.
#[inline(always)]
pub fn take_diversion(skb: *mut __sk_buff) -> bool {
    let is_asked = index(skb) & DIVERT != 0;
    if is_asked {
        set_index(skb, index(skb) & !DIVERT);
    }
    is_asked
}

#[inline(always)]
fn index(skb: *mut __sk_buff) -> u32 {
    // SAFETY: the pointer is the program's context, whose fields are read and written whole.
    unsafe { (&raw const (*skb).tc_index).read_volatile() }
}

#[inline(always)]
fn set_index(skb: *mut __sk_buff, index: u32) {
    // SAFETY: as above.
    unsafe { (&raw mut (*skb).tc_index).write_volatile(index) }
}
