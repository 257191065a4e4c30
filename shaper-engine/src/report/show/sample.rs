//! The heaviest flows within one bucket. The datapath keeps no names of those, so they are taken from
//! a short look at the packets, which go through the policy's own classifier.

use std::{cmp::Reverse, time::Instant};

use anyhow::{Context, Result};
use foldhash::HashMap;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use shaper_common::abi::{
    key::{Field, Key},
    word::Word,
};
use shaper_policy::{
    PolicyEntry,
    model::{action::ActionConfig, scope::Scope},
    syntax::fields::Fields,
};

use crate::{
    clock::now,
    report::{Count, key::FlowKey, show::tap::Tap},
    view::{View, machines::InProcess},
};

/// Enough to rank flows by, and a bound on what the look costs a busy host.
const MOST_PACKETS: usize = 50_000;

#[derive(Debug, Serialize, Deserialize)]
pub struct SampledFlow {
    pub direction: String,
    pub key: FlowKey,
    /// The bytes are those above the link header.
    pub seen: Count,
    /// Of the bytes that were seen in its direction, from 0 to 1.
    pub share: f64,
}

/// The heaviest `top` each way. `nets` are the addresses that all of its packets have, if there are such.
pub fn heaviest(
    view: &View,
    entry: PolicyEntry,
    nets: &[IpNet],
    top: usize,
    until: Instant,
) -> Result<Vec<SampledFlow>> {
    // The tap's filter knows only outer addresses.
    let nets = if view.policy.has_tunnels() { &[] } else { nets };
    let (tap, machine) = (Tap::open(nets)?, InProcess::dry_run(view, now()));
    let detour = view.policy.has_bypass().then(|| Detour::open(view, entry)).transpose()?;
    let mut seen = HashMap::<_, Count>::default();
    for _ in 0..MOST_PACKETS {
        let parsed = tap.next(until, |frame, envelope| machine.parse(frame, envelope))?;
        let Some((packet, metadata)) = parsed else { break };
        let interface = packet.key.get(Field::INTERFACE) as u32;
        let is_limited = view.host.interfaces.iter().any(|(index, _)| *index == interface);
        let owner = || machine.with_side(&packet, &metadata, |it, _| (it.entry.id, it.side));
        if let Some((_, side)) =
            is_limited.then(owner).flatten().filter(|(id, _)| *id == entry.id.0)
        {
            *seen.entry((side, flow_of(&packet.key), interface)).or_default() +=
                Count { packets: 1, bytes: packet.bytes.into() };
        }
    }
    drop((tap, detour));

    // A packet that crosses two limited interfaces is seen at both.
    let mut flows = HashMap::<_, Count>::default();
    for ((side, key, _), count) in seen {
        let most = flows.entry((side, key)).or_default();
        *most = std::cmp::max_by_key(*most, count, |it| it.bytes);
    }
    let scope = Scope::new(&Fields::default()).expect("the default scope is a flow");
    let by_flow = PolicyEntry { config: &ActionConfig { scope, ..entry.config.clone() }, ..entry };
    let each_way = entry.sides().flat_map(|side| {
        let mut flows = Vec::from_iter(flows.iter().filter(|((of, _), _)| *of == side));
        let all: u64 = flows.iter().map(|(_, count)| count.bytes).sum();
        flows.sort_by_key(|(_, count)| Reverse(count.bytes));
        flows.into_iter().take(top).map(move |((_, key), seen)| SampledFlow {
            direction: entry.side_name(side).into(),
            key: FlowKey::new(view, by_flow, key),
            seen: *seen,
            share: seen.bytes as f64 / all.max(1) as f64,
        })
    });
    Ok(each_way.collect())
}

/// While it lasts, the packets of a rule or a subscriber do not bypass the stack, where a tap sees them.
struct Detour<'a>(&'a Word);

impl<'a> Detour<'a> {
    fn open(view: &'a View, entry: PolicyEntry) -> Result<Self> {
        let place = view.memory.host[0].watched.iter().find(|it| it.replace(0, entry.id.0));
        place.map(Self).context("too many others are being shown at once")
    }
}

impl Drop for Detour<'_> {
    fn drop(&mut self) {
        self.0.set(0);
    }
}

fn flow_of(packet: &Key) -> Key {
    let mut flow = Key { src: packet.src, dst: packet.dst, ..Key::default() };
    for field in [Field::FAMILY, Field::PROTO, Field::SPORT, Field::DPORT] {
        flow.mark(field, packet.get(field));
    }
    flow
}
