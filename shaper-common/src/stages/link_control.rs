//! Keeps a link working behind a limit that is full, within budgets too small for a tunnel.
//!
//! Neighbour discovery that stays on the link passes ahead of its rule. The rest meets its rule first,
//! and passes in spite of a refusal. Only neighbour discovery gets past a rule that drops, as ARP
//! does. What is over its budget is an ordinary packet.

use core::hint::black_box;

use super::{Run, job::Job};
use crate::{
    abi::{
        compiled_policy::{CompiledAction, CompiledPolicy},
        counters::{HostCounter, Verdict},
        key::{Field, Mask, scramble},
        time::{TICKS_PER_SECOND, Ticks},
    },
    features::Features,
    limiter::bucket::advance,
    machine::Machine,
    parse::{Packet, has_link_scope, port, protocol},
    steps::{Lookup, SlowSteps},
};

/// Each has budgets of its own, so that a flood of one cannot silence another.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    NeighbourDiscovery,
    Mld,
    Dhcp,
    Dhcpv6,
    InTunnel,
    // A router would pass these on, so they could carry data anywhere.
    RoutableNeighbourDiscovery,
    RoutableDhcp,
    RoutableDhcpv6,
}

impl Kind {
    fn of(packet: &Packet) -> Self {
        const BROADCAST: u64 = !0 << 32;
        let key = &packet.key;
        let stays = if key.is_v6() { has_link_scope(key.dst) } else { key.dst[0] == BROADCAST };
        let dport = key.optional(Field::DPORT).unwrap_or(0) as u16;
        let (on_link, routable) = match dport {
            _ if packet.is(Packet::NEIGHBOUR_DISCOVERY) => {
                (Self::NeighbourDiscovery, Self::RoutableNeighbourDiscovery)
            }
            _ if key.optional(Field::PROTO) == Some(protocol::ICMPV6.into()) => return Self::Mld,
            port::DHCP_SERVER | port::DHCP_CLIENT => (Self::Dhcp, Self::RoutableDhcp),
            port::DHCPV6_CLIENT | port::DHCPV6_SERVER => (Self::Dhcpv6, Self::RoutableDhcpv6),
            _ => return Self::InTunnel,
        };
        if stays { on_link } else { routable }
    }

    fn is_routable(self) -> bool {
        self as usize >= Self::RoutableNeighbourDiscovery as usize
    }
}

/// A budget counts messages of this many bytes. A longer one counts as several.
const MESSAGE_LEN: u64 = 350;
/// The messages that one sender may send at once.
const BURST: u64 = 20;
/// The time for one message of one sender: 10 a second, or 2 kbit/s where they are routable.
const INTERVAL: Ticks = TICKS_PER_SECOND / 10;
const ROUTABLE_INTERVAL: Ticks = MESSAGE_LEN * 8 * TICKS_PER_SECOND / 2000;
/// All senders together get as much as this many.
const SENDERS: u64 = 20;
const ROUTABLE_SENDERS: u64 = 8;

const SENDER: Mask =
    Mask { v4: !0 << 32, dst6: [0; 2], ..Mask::ADDRESSES }.and(Field::INTERFACE).and(Field::TRAITS);

pub fn passes_ahead_of_rule(run: &mut Run<impl SlowSteps>) -> bool {
    let packet = &run.job.packet;
    packet.is(Packet::NEIGHBOUR_DISCOVERY) && has_link_scope(packet.key.dst) && is_exempted(run)
}

pub fn passes_in_spite_of(run: &mut Run<impl SlowSteps>, refusal: Verdict) -> bool {
    let packet = &run.job.packet;
    packet.is(Packet::LINK_CONTROL)
        && (refusal != Verdict::Denied
            || packet.is(Packet::NEIGHBOUR_DISCOVERY)
            // It needs its lease to reach the payment page.
            || run.uses(Features::SUSPENDED))
        && is_exempted(run)
}

/// A rule that names ports or a protocol is meant for these packets.
fn is_exempted(run: &mut Run<impl SlowSteps>) -> bool {
    !run.action.has(CompiledAction::NAMES_TRANSPORT) && run.machine.exempt_link_control(run.job)
}

/// Charges the budgets and counts the packet as exempt, if they have room.
pub fn exempt(machine: &impl Machine, job: &mut Job) -> Lookup<bool> {
    let (policy, packet) = (machine.policy(job.generation), &job.packet);
    let kind = Kind::of(packet);
    // A plan or a quota is one sender, however many addresses it uses.
    let is_metered = job.action_flags & (CompiledAction::SUBSCRIBER | CompiledAction::QUOTA) != 0;
    let sender = match is_metered {
        true => scramble(if job.is_keyed() { job.tag } else { job.slot.into() }),
        false => policy.header()?.secret.hash(&packet.key, &SENDER, packet.id.into()),
    };
    let budgets = &machine.host_state()?.link_control;
    let [all, each @ ..] = &budgets[black_box(kind as usize) % budgets.len()];
    let own = each.get(black_box(sender as usize % each.len()))?;

    let (interval, senders) = if kind.is_routable() {
        (ROUTABLE_INTERVAL, ROUTABLE_SENDERS)
    } else {
        (INTERVAL, SENDERS)
    };
    let now = machine.now();
    let has_room = own.get().max(all.get()) < now + BURST * interval;
    if has_room {
        let cost = interval * u64::from(packet.bytes).max(MESSAGE_LEN) / MESSAGE_LEN;
        advance(own, cost, now);
        advance(all, cost / senders, now);
        machine.count_for_host(HostCounter::Exempt, packet);
    }
    Some(has_room)
}
