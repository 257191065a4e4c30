//! Forwards frames between the two ports of a bridge at XDP.
//!
//! The bridge and the limited port's TC programs stay in place. A frame is either decided here and
//! never meets them, or it is left to them untouched. So no frame is charged twice or not at all, and
//! a bypass that is off changes nothing but the cost.

use bytemuck::Zeroable;

use crate::{
    abi::{
        compiled_policy::CompiledAction,
        time::Ticks,
        word::{Word, opaque, unbounded},
    },
    classify::Matched,
    features::Features,
    machine::Machine,
    parse::Bytes,
    rewrite::Checksum,
};

pub const MAX_PORTS: usize = 16;
pub const MAX_LOCAL_ADDRESSES: usize = 32;

/// Only the daemon writes it. It is not pinned, so each daemon's programs have their own.
#[repr(C)]
#[derive(Debug, Zeroable)]
pub struct BypassTable {
    /// Each list ends at its first zero.
    pub ports: [Port; MAX_PORTS],
    /// The [MAC addresses](mac) that the bridges deliver to this host.
    pub local: [Word; MAX_LOCAL_ADDRESSES],
    /// The namespace's cookie, and the [`DeviceOffsets`] that tell a tracepoint whose a device is.
    pub namespace: Word,
    pub offsets: [Word; 3],
}

/// Where the running kernel has a device's index, its namespace, and the cookie of that.
pub type DeviceOffsets = [u32; 3];

#[repr(C)]
#[derive(Debug, Zeroable)]
pub struct Port {
    /// The index of the other port, above its own.
    pub route: Word,
    /// Until when frames may bypass, above the constants below. The daemon keeps renewing it, so the
    /// bridge takes over when nobody watches it for changes.
    pub lease: Word,
}

impl Port {
    /// The other port is the limited one, so frames that arrive here are its egress.
    pub const EGRESS: u64 = 1;
    /// Rules apply in that direction. Otherwise connections are only followed.
    pub const LIMITS: u64 = 1 << 1;
    /// Its frames come from software, which may leave their checksums to a card.
    pub const VIRTUAL: u64 = 1 << 2;
    pub const FLAGS: u64 = 0xff;

    pub const fn route(from: u32, to: u32) -> u64 {
        (to as u64) << 32 | from as u64
    }
}

/// A MAC address as a number, with its first byte lowest.
pub const fn mac([a, b, c, d, e, f]: [u8; 6]) -> u64 {
    u64::from_le_bytes([a, b, c, d, e, f, 0, 0])
}

/// What a job knows of a frame's way across the box.
#[repr(C)]
#[derive(Debug, Zeroable)]
pub struct Crossing {
    /// The port that it leaves by.
    pub target: u32,
    /// Those of the [`Port`] that it has come in by.
    flags: u32,
    /// Only for a [`Port::VIRTUAL`] one.
    pub unfinished: Checksum,
    /// The time for leases, which is read once in each of the kernel's ticks.
    tick: u64,
    now: Ticks,
}

impl Crossing {
    /// Gives `None` for a frame that is the bridge's business.
    pub fn plan(
        &mut self,
        machine: &impl Machine,
        table: &BypassTable,
        arrival: u32,
        frame: &impl Bytes,
    ) -> Option<()> {
        const GROUP: u64 = 1;
        let port = table.port(arrival)?;
        let (route, lease, tick) = (port.route.get(), port.lease.get(), machine.tick());
        (self.target, self.flags) = ((route >> 32) as u32, (lease & Port::FLAGS) as u32);
        if tick != self.tick {
            (self.tick, self.now) = (tick, machine.now());
        }
        let to = u64::from_le(frame.at(0)?) << 16 >> 16;
        let from = u64::from_le(frame.at(4)?) >> 16;
        // The bridge drops a frame whose source cannot be a host's.
        let is_unicast = (to | from) & GROUP == 0 && from != 0;
        let is_leased = route as u32 == arrival && self.now < lease & !Port::FLAGS;
        (is_leased && is_unicast && !table.is_local(to)).then_some(())
    }

    /// Whether its port has any of `flags`.
    pub fn has(&self, flags: u64) -> bool {
        u64::from(self.flags) & flags != 0
    }
}

impl BypassTable {
    pub fn port(&self, index: u32) -> Option<&Port> {
        let indices = self.ports.iter().map(|port| port.route.get() as u32);
        let place = indices.take_while(|it| *it != 0).position(|it| it == index)?;
        // The verifier would follow each place on a path of its own.
        Some(&self.ports[opaque(unbounded(place as u64) as usize) % MAX_PORTS])
    }

    fn is_local(&self, address: u64) -> bool {
        self.local.iter().map(Word::get).take_while(|it| *it != 0).any(|it| it == address)
    }
}

/// Only the stack has queues to wait in, and only there can `shaper show` look at packets. All of a
/// rule's packets go the same way, so none overtakes another.
pub fn needs_stack(machine: &impl Machine, matched: &Matched) -> bool {
    let flags = matched.action.flags & (CompiledAction::DELAY | CompiledAction::OBSERVE);
    let is_watched = |it: &Word| it.get() == matched.entry.id;
    machine.features().has(Features::DELAY) && flags == CompiledAction::DELAY
        || machine.host_state().is_some_and(|host| host.watched.iter().any(is_watched))
}
