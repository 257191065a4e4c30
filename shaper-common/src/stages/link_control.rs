//! Keeps a link working behind a limit that is full, within a budget too small for a tunnel.
//!
//! Neighbour discovery passes ahead of its rule, even one that drops: ARP does too. MLD and DHCP meet
//! their rule first, and pass in spite of any refusal but that of a rule that drops. What is over
//! the budget is an ordinary packet.

use super::{Run, job::Job};
use crate::{
    abi::{
        compiled_policy::{CompiledAction, CompiledPolicy},
        counters::{HostCounter, Verdict},
        key::{Field, Mask},
        time::{TICKS_PER_SECOND, Ticks},
    },
    limiter::bucket::advance,
    machine::Machine,
    parse::Packet,
    steps::{Lookup, SlowSteps},
};

/// What a packet costs at 10 a second for each sender, and at 200 for all. Each budget holds 2 s.
const COST_TO_SENDER: Ticks = TICKS_PER_SECOND / 10;
const COST_TO_ALL: Ticks = TICKS_PER_SECOND / 200;
const CAPACITY: Ticks = 2 * TICKS_PER_SECOND;

const SENDER: Mask =
    Mask { v4: !0 << 32, dst6: [0; 2], ..Mask::ADDRESSES }.and(Field::INTERFACE).and(Field::TRAITS);

pub fn passes_ahead_of_rule(run: &mut Run<impl SlowSteps>) -> bool {
    run.job.packet.is(Packet::NEIGHBOUR_DISCOVERY) && is_exempted(run)
}

pub fn passes_in_spite_of(run: &mut Run<impl SlowSteps>, refusal: Verdict) -> bool {
    let packet = &run.job.packet;
    packet.is(Packet::LINK_CONTROL)
        && !packet.is(Packet::NEIGHBOUR_DISCOVERY)
        && refusal != Verdict::Denied
        && is_exempted(run)
}

/// A rule that names ports or a protocol is meant for these packets.
fn is_exempted(run: &mut Run<impl SlowSteps>) -> bool {
    !run.action.has(CompiledAction::NAMES_TRANSPORT) && run.machine.exempt_link_control(run.job)
}

/// Charges the budgets and counts the packet as exempt, if they have room.
pub fn exempt(machine: &impl Machine, job: &mut Job) -> Lookup<bool> {
    let (policy, now) = (machine.policy(job.generation), machine.now());
    let hash = policy.header()?.secret.hash(&job.packet.key, &SENDER, job.packet.sender.into());
    let host = machine.host_state()?;
    let own = &host.link_control_by_sender[hash as usize % host.link_control_by_sender.len()];
    let has_room = own.get().max(host.link_control.get()) < now + CAPACITY;
    if has_room {
        advance(own, COST_TO_SENDER, now);
        advance(&host.link_control, COST_TO_ALL, now);
        machine.count_for_host(HostCounter::Exempt, &job.packet);
    }
    Some(has_room)
}
