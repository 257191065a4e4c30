//! Turns what a hook hands over into a [`Packet`].

use core::{arch::asm, ffi::c_void, mem::MaybeUninit};

use aya_ebpf::{
    bindings::{__sk_buff, xdp_md},
    helpers::generated::{bpf_skb_load_bytes, bpf_xdp_get_buff_len, bpf_xdp_load_bytes},
};
use shaper_common::{
    abi::side::Direction,
    parse::{Bytes, Envelope, Packet, Plain},
};

use crate::runtime::bounded_loop;

/// A hook's view of one frame.
pub trait Context: Copy {
    /// The part of the frame that can be read in place.
    fn linear(self) -> Linear;
    fn envelope(self) -> Envelope;
    /// Copies from anywhere in the frame, and tells whether it could.
    ///
    /// # Safety
    /// `to` must have room for `len` bytes.
    unsafe fn copy(self, offset: u32, to: *mut c_void, len: u32) -> bool;

    /// Parses headers of every kind.
    fn parse_closely(self, packet: &mut Packet);
    /// The same, wherever they lie.
    fn parse_paged(self, packet: &mut Packet);

    fn headers(self, packet: &mut Packet) {
        self.headers_at(packet, &self.envelope());
    }

    /// The packet keeps the interface and the direction of this envelope.
    fn headers_at(self, packet: &mut Packet, envelope: &Envelope) {
        packet.read(&Glance(self.linear()), envelope);
        if packet.notes != 0 {
            self.parse_closely(packet);
            // What seems missing or cut short may only lie deep, or outside the linear part.
            if packet.is(Packet::EXEMPT | Packet::MALFORMED) {
                self.parse_paged(packet);
            }
        }
    }
}

fn closely(context: impl Context, packet: *mut Packet) -> u32 {
    // SAFETY: the verifier has proved that it is null or points to a packet.
    let Some(packet) = (unsafe { packet.as_mut() }) else { return 0 };
    packet.read(&context.linear(), &context.envelope().at_place_of(packet));
    1
}

/// A global function, which the verifier walks once and not once for each path that leads to it.
/// In return it assumes that pointers may be null, and wants a number back.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn shaper_parse_xdp(context: *mut xdp_md, packet: *mut Packet) -> u32 {
    closely(Xdp(context), packet)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn shaper_parse_tc(skb: *mut __sk_buff, packet: *mut Packet) -> u32 {
    closely(Tc::ingress(skb), packet)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn shaper_parse_buffers(context: *mut xdp_md, packet: *mut Packet) -> u32 {
    let envelope = Xdp(context).whole_envelope();
    // SAFETY: the verifier has proved that it is null or points to a packet.
    let packet = unsafe { packet.as_mut() };
    packet.map(|it| it.read(&Paged(Xdp(context)), &envelope.at_place_of(it))).is_some().into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn shaper_parse_pages(context: *mut __sk_buff, packet: *mut Packet, bare: bool) -> u32 {
    let context = Tc { bare, ..Tc::ingress(context) };
    // SAFETY: the verifier has proved that it is null or points to a packet.
    let packet = unsafe { packet.as_mut() };
    packet.map(|it| it.read(&Paged(context), &context.envelope().at_place_of(it))).is_some().into()
}

pub struct Linear {
    start: usize,
    end: usize,
}

impl Bytes for Linear {
    /// The verifier walks each turn. What lies deeper is left to [`Paged`].
    const DEPTH: u32 = 4;

    fn at<T: Plain>(&self, offset: u32) -> Option<T> {
        let (header, header_end): (usize, usize);
        // SAFETY: it only adds. Left to itself, LLVM checks one register and reads through another,
        // or turns a one-byte check into `header >= end`, and the verifier follows neither. The mask
        // changes no offset that the parser can reach, but older verifiers lose track of that.
        unsafe {
            asm!(
                "{offset} &= {FARTHEST}",
                "{header} += {offset}",
                "{end} = {header}",
                "{end} += {len}",
                header = inout(reg) self.start => header,
                end = lateout(reg) header_end,
                offset = inout(reg) offset as usize => _,
                FARTHEST = const 0x7fff,
                len = const size_of::<T>(),
                options(pure, nomem, nostack),
            );
        }
        // SAFETY: the bytes lie in the frame and any are a valid `T`. BPF may load them unaligned.
        (header_end <= self.end).then(|| unsafe { (header as *const T).read() })
    }
}

struct Glance(Linear);

impl Bytes for Glance {
    const AT_A_GLANCE: bool = true;

    fn at<T: Plain>(&self, offset: u32) -> Option<T> {
        self.0.at(offset)
    }
}

pub struct Paged<C>(pub C);

impl<C: Context> Bytes for Paged<C> {
    fn at<T: Plain>(&self, offset: u32) -> Option<T> {
        let mut header = MaybeUninit::<T>::uninit();
        // SAFETY: `header` has room for a `T`, and a copy that succeeds fills it.
        unsafe {
            let copied = self.0.copy(offset, header.as_mut_ptr().cast(), size_of::<T>() as u32);
            copied.then(|| header.assume_init())
        }
    }

    fn repeat(mut step: impl FnMut() -> bool) {
        bounded_loop(Self::DEPTH, move |_| step());
    }
}

/// Reads in place where it can, which spares a call.
pub struct Anywhere<C>(pub C);

impl<C: Context> Bytes for Anywhere<C> {
    fn at<T: Plain>(&self, offset: u32) -> Option<T> {
        self.0.linear().at(offset).or_else(|| Paged(self.0).at(offset))
    }

    fn repeat(step: impl FnMut() -> bool) {
        Paged::<C>::repeat(step);
    }
}

/// Reads a field of the context. The verifier accepts only a plain load of the whole field.
macro_rules! field {
    ($context:expr, $field:ident) => {
        // SAFETY: the kernel's context is valid for as long as the program runs.
        unsafe { (&raw const (*$context).$field).read_volatile() }
    };
}

/// Reads a field that the kernel widens to a pointer. Left to itself, LLVM may keep only half of it.
macro_rules! pointer {
    ($context:expr, $type:ty, $field:ident) => {{
        let pointer: usize;
        // SAFETY: as above.
        unsafe {
            asm!(
                "{0} = *(u32 *)({1} + {2})",
                lateout(reg) pointer,
                in(reg) $context,
                const core::mem::offset_of!($type, $field),
                options(readonly, nostack),
            );
        }
        pointer
    }};
}

#[derive(Clone, Copy)]
pub struct Xdp(pub *mut xdp_md);

impl Xdp {
    /// With the length of all buffers.
    pub fn whole_envelope(self) -> Envelope {
        // SAFETY: the pointer is the program's context.
        Envelope { len: unsafe { bpf_xdp_get_buff_len(self.0) } as u32, ..self.envelope() }
    }
}

impl Context for Xdp {
    fn linear(self) -> Linear {
        Linear { start: pointer!(self.0, xdp_md, data), end: pointer!(self.0, xdp_md, data_end) }
    }

    fn envelope(self) -> Envelope {
        let linear = self.linear();
        Envelope {
            // The length of the first buffer only, which saves a call. If the IP packet goes on beyond it,
            // the packet seems cut short and is parsed again.
            len: (linear.end - linear.start) as u32,
            interface: field!(self.0, ingress_ifindex),
            ..Envelope::default()
        }
    }

    unsafe fn copy(self, offset: u32, to: *mut c_void, len: u32) -> bool {
        // SAFETY: the caller vouches for `to`.
        unsafe { bpf_xdp_load_bytes(self.0, offset, to, len) == 0 }
    }

    fn parse_closely(self, packet: &mut Packet) {
        shaper_parse_xdp(self.0, packet);
    }

    fn parse_paged(self, packet: &mut Packet) {
        shaper_parse_buffers(self.0, packet);
    }
}

/// TC tells a program neither its direction nor whether the device has link headers.
#[derive(Clone, Copy)]
pub struct Tc {
    pub skb: *mut __sk_buff,
    pub direction: Direction,
    pub bare: bool,
}

impl Context for Tc {
    fn linear(self) -> Linear {
        let start = pointer!(self.skb, __sk_buff, data);
        Linear { start, end: pointer!(self.skb, __sk_buff, data_end) }
    }

    fn envelope(self) -> Envelope {
        Envelope {
            len: field!(self.skb, len),
            interface: field!(self.skb, ifindex),
            egress: self.direction == Direction::Egress,
            is_aggregate: field!(self.skb, gso_size) != 0,
            // Read in any case, or the verifier meets the unset part of a `None` on the stack.
            bare: self.bare.then_some(u16::from_be(field!(self.skb, protocol) as u16)),
            stripped_tag: (field!(self.skb, vlan_present) != 0)
                .then_some(field!(self.skb, vlan_tci) as u16),
        }
    }

    unsafe fn copy(self, offset: u32, to: *mut c_void, len: u32) -> bool {
        // SAFETY: the caller vouches for `to`.
        unsafe { bpf_skb_load_bytes(self.skb.cast(), offset, to, len) == 0 }
    }

    fn parse_closely(self, packet: &mut Packet) {
        // With no link header, what needs a closer look is too rare to be worth twice the states.
        // So that is left to `parse_paged`.
        if self.bare {
            packet.notes = Packet::MALFORMED;
        } else {
            shaper_parse_tc(self.skb, packet);
        }
    }

    fn parse_paged(self, packet: &mut Packet) {
        shaper_parse_pages(self.skb, packet, self.bare);
    }
}

impl Tc {
    /// For code that needs neither the direction nor the link header.
    pub fn ingress(skb: *mut __sk_buff) -> Self {
        Self { skb, direction: Direction::Ingress, bare: false }
    }

    pub fn firewall_mark(self) -> u32 {
        field!(self.skb, mark)
    }

    /// Its MAC address is not this device's.
    pub fn is_for_another_host(self) -> bool {
        const PACKET_OTHERHOST: u32 = 3;
        field!(self.skb, pkt_type) == PACKET_OTHERHOST
    }

    /// Makes an aggregate count as its segments.
    pub fn split(self, packet: &mut Packet) {
        let segment_size = field!(self.skb, gso_size);
        if segment_size != 0 {
            packet.split(&self.envelope(), segment_size, field!(self.skb, gso_segs));
        }
    }
}
