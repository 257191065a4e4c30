//! Carries out a [`Ruling`]. No other code changes a packet.

use aya_ebpf::{
    bindings::{
        __sk_buff, BPF_F_INGRESS, BPF_F_RECOMPUTE_CSUM, TC_ACT_SHOT, TC_ACT_UNSPEC, xdp_action,
        xdp_md,
    },
    helpers::generated::{
        bpf_l4_csum_replace, bpf_redirect, bpf_skb_set_tstamp, bpf_skb_store_bytes,
        bpf_xdp_store_bytes,
    },
};
use shaper_common::{
    abi::{side::Direction, time::TICKS_PER_NS},
    features::Features,
    machine::Machine,
    parse::{Packet, Plain},
    rewrite::BytesMut,
    ruling::{Disposition, Edits, Ruling},
};

use crate::{
    context::{Context, Paged, Tc, Xdp},
    kernel::KERNEL,
    steps::hidden,
};

const MONOTONIC: u8 = 1;
/// In `tc_index`: the packet is to take a detour through the IFB. The other bits hold its
/// [`Ruling::charged_mark`].
const DIVERT: u32 = 0x4000;

/// How a hook does each thing that a ruling can ask for.
pub trait Apply: Context {
    /// What its programs return.
    type Action;
    const PASS: Self::Action;
    const DROP: Self::Action;

    fn edit(self, packet: &Packet, edits: Edits);
    fn pass(self, ruling: Ruling) -> Self::Action;
    /// Gives `None` if the packet cannot be turned into one.
    fn challenge(self, packet: &Packet, number: u32) -> Option<Self::Action>;

    fn apply(self, ruling: Ruling, packet: &Packet) -> Self::Action {
        if ruling.passes() && ruling.edits != Edits::NONE {
            self.edit(packet, ruling.edits);
        }
        match ruling.disposition {
            Disposition::Pass => self.pass(ruling),
            Disposition::Drop => Self::DROP,
            Disposition::Challenge => {
                self.challenge(packet, ruling.challenge).unwrap_or(Self::DROP)
            }
        }
    }
}

impl Apply for Xdp {
    type Action = u32;
    const PASS: u32 = xdp_action::XDP_PASS;
    const DROP: u32 = xdp_action::XDP_DROP;

    fn edit(self, packet: &Packet, edits: Edits) {
        edit_xdp(self.0, packet, edits.0);
    }

    /// XDP can neither delay a packet nor leave a mark on it.
    fn pass(self, _: Ruling) -> u32 {
        Self::PASS
    }

    fn challenge(self, packet: &Packet, number: u32) -> Option<u32> {
        (challenge_xdp(self.0, packet, number) != 0).then_some(xdp_action::XDP_TX)
    }
}

impl Apply for Tc {
    type Action = i32;
    /// `TC_ACT_OK` would skip every program and filter behind ours.
    const PASS: i32 = TC_ACT_UNSPEC;
    const DROP: i32 = TC_ACT_SHOT;

    fn edit(self, packet: &Packet, edits: Edits) {
        edit_tc(self.skb, packet, edits.0);
    }

    fn pass(self, ruling: Ruling) -> i32 {
        if ruling.charged_mark != 0 {
            self.leave_charged_mark(ruling.charged_mark);
        }
        if ruling.departure != 0 {
            self.hold_until(ruling.departure / TICKS_PER_NS);
        }
        Self::PASS
    }

    fn challenge(self, packet: &Packet, number: u32) -> Option<i32> {
        (challenge_tc(self.skb, packet, number) != 0).then_some(())?;
        let flags = if self.direction == Direction::Egress { BPF_F_INGRESS } else { 0 };
        // SAFETY: the helper takes only numbers.
        Some(unsafe { bpf_redirect(self.envelope().interface, flags.into()) as i32 })
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn edit_xdp(context: *mut xdp_md, packet: *const Packet, edits: u32) -> u32 {
    // SAFETY: the verifier has proved that it is null or points to a packet.
    if let Some(packet) = unsafe { packet.as_ref() } {
        packet.edit(&mut Paged(Xdp(context)), Edits(edits));
    }
    hidden(0)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn edit_tc(skb: *mut __sk_buff, packet: *const Packet, edits: u32) -> u32 {
    // SAFETY: the verifier has proved that it is null or points to a packet.
    if let Some(packet) = unsafe { packet.as_ref() } {
        packet.edit(&mut Paged(Tc::ingress(skb)), Edits(edits));
    }
    hidden(0)
}

fn challenge(frame: &mut impl BytesMut, packet: *const Packet, number: u32) -> u32 {
    // SAFETY: the verifier has proved that it is null or points to a packet.
    let packet = unsafe { packet.as_ref() }.filter(|_| KERNEL.features().has(Features::DEFENDED));
    hidden(packet.and_then(|packet| packet.challenge(frame, number)).is_some().into())
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn challenge_xdp(context: *mut xdp_md, packet: *const Packet, number: u32) -> u32 {
    challenge(&mut Paged(Xdp(context)), packet, number)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn challenge_tc(skb: *mut __sk_buff, packet: *const Packet, number: u32) -> u32 {
    challenge(&mut Paged(Tc::ingress(skb)), packet, number)
}

impl BytesMut for Paged<Xdp> {
    fn put<T: Plain>(&mut self, offset: u32, mut value: T) -> Option<()> {
        let (from, len) = ((&raw mut value).cast(), size_of::<T>() as u32);
        // SAFETY: the length is that of `value`.
        (unsafe { bpf_xdp_store_bytes(self.0.0, offset, from, len) } == 0).then_some(())
    }
}

impl BytesMut for Paged<Tc> {
    const KNOWS_OFFLOADS: bool = true;

    fn put<T: Plain>(&mut self, offset: u32, value: T) -> Option<()> {
        self.0.store(offset, value, BPF_F_RECOMPUTE_CSUM)
    }

    /// The helper leaves a checksum alone that the card has yet to finish. Elsewhere the two
    /// changes cancel out, so the sum that a card has taken of the frame stays right.
    fn put_transport(&mut self, offset: u32, [old, new]: [u16; 2], checksum: u32) -> Option<()> {
        self.0.store(offset, new, 0)?;
        let width = size_of::<u16>() as u64;
        // SAFETY: the pointer is the program's context.
        let result =
            unsafe { bpf_l4_csum_replace(self.0.skb, checksum, old.into(), new.into(), width) };
        (result == 0).then_some(())
    }
}

impl Tc {
    fn store<T: Plain>(self, offset: u32, value: T, flags: u32) -> Option<()> {
        let (from, len) = ((&raw const value).cast(), size_of::<T>() as u32);
        // SAFETY: the length is that of `value`.
        (unsafe { bpf_skb_store_bytes(self.skb, offset, from, len, flags.into()) } == 0)
            .then_some(())
    }

    pub fn find_charged_mark(self) -> u16 {
        let index = index(self.skb);
        ((index % DIVERT) | (index >> 1 & DIVERT)) as u16
    }

    fn leave_charged_mark(self, mark: u16) {
        let mark = u32::from(mark);
        set_index(self.skb, (mark % DIVERT) | (mark & DIVERT) << 1);
    }

    /// Has `fq` hold the packet, here or on the IFB. A later time that its sender has set stays.
    fn hold_until(self, ns: u64) {
        let (skb, is_egress) = (self.skb, self.direction == Direction::Egress);
        // SAFETY: the pointer is the program's context, whose fields are read and written whole.
        unsafe {
            let is_paced = (&raw const (*skb).tstamp_type).read_volatile() == MONOTONIC;
            let ns = if is_paced { ns.max((&raw const (*skb).tstamp).read_volatile()) } else { ns };
            // The helper refuses PPPoE and stacked tags. A time of no kind does for `fq`, but would
            // not survive the way to the IFB.
            let is_stamped = bpf_skb_set_tstamp(skb, ns, MONOTONIC.into()) == 0;
            if is_egress && !is_stamped {
                (&raw mut (*skb).tstamp).write_volatile(ns);
            } else if !is_egress && is_stamped {
                set_index(skb, index(skb) | DIVERT);
            }
        }
    }
}

/// Tells whether [`Tc::hold_until`] has asked for the detour, and forgets that.
pub fn take_diversion(skb: *mut __sk_buff) -> bool {
    let is_asked = index(skb) & DIVERT != 0;
    if is_asked {
        set_index(skb, index(skb) & !DIVERT);
    }
    is_asked
}

fn index(skb: *mut __sk_buff) -> u32 {
    // SAFETY: the pointer is the program's context, whose fields are read and written whole.
    unsafe { (&raw const (*skb).tc_index).read_volatile() }
}

fn set_index(skb: *mut __sk_buff, index: u32) {
    // SAFETY: as above.
    unsafe { (&raw mut (*skb).tc_index).write_volatile(index) }
}
