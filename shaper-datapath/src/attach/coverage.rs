//! Which devices a policy limits, and how. A device answers to each of its names.

use std::collections::BTreeMap;

use shaper_common::abi::side::Direction;
use shaper_policy::{Interface, Policy};

use super::queues::IFB_PREFIX;
use crate::host::{
    netlink::{Device, Framing},
    topology::Topology,
};

pub struct Coverage<'a> {
    pub policy: &'a Policy,
    pub topology: &'a Topology,
    limited: BTreeMap<u32, Limited<'a>>,
}

#[derive(Clone, Copy)]
pub struct Limited<'a> {
    pub device: &'a Device,
    /// The policy's first entry that matches.
    pub entry: &'a Interface,
    policy: &'a Policy,
}

impl<'a> Coverage<'a> {
    pub fn new(policy: &'a Policy, topology: &'a Topology) -> Self {
        let devices = topology.devices().filter(|device| !device.name.starts_with(IFB_PREFIX));
        let limited = devices.filter_map(|device| {
            let matches = |entry: &&Interface| device.names().any(|name| entry.name.matches(name));
            let entry = policy.interfaces.iter().find(matches)?;
            Some((device.index, Limited { device, entry, policy }))
        });
        Self { policy, topology, limited: limited.collect() }
    }

    /// In the order of their indices.
    pub fn limited(&self) -> impl Iterator<Item = Limited<'a>> {
        self.limited.values().copied()
    }

    pub fn get(&self, index: u32) -> Option<Limited<'a>> {
        self.limited.get(&index).copied()
    }

    pub fn includes(&self, device: &Device) -> bool {
        self.limited.contains_key(&device.index)
    }

    /// The limited devices that are stacked on this one, at any height.
    pub fn above(&self, lower: &Device) -> impl Iterator<Item = &'a Device> {
        self.topology.above(lower).into_iter().filter(|upper| self.includes(upper))
    }
}

impl<'a> Limited<'a> {
    /// Whether any rule or subscriber can match a packet that goes this way.
    pub fn is_matched(self, direction: Direction) -> bool {
        self.device.names().any(|name| self.policy.looks_at(name, direction))
    }

    /// With no rule at all the way in stays hooked, so that unmatched packets are counted.
    pub fn needs_ingress(self) -> bool {
        self.is_matched(Direction::Ingress) || !self.is_matched(Direction::Egress)
    }

    /// Bans hold whatever the rules are, so they need the way in hooked. That leaves out a
    /// container's device that the policy does not name, which the policy's rules must not reach.
    pub fn enforces_bans(self) -> bool {
        let container = self.policy.container_rules.get(&self.device.name);
        self.device.framing != Framing::Ipsec && !container.is_some_and(|it| it.is_apart)
    }

    /// The first rule that asks for the mark or the cgroup of an incoming packet.
    pub fn rule_that_needs_tc(self) -> Option<&'a str> {
        let mut rules = self.policy.rules.iter().filter(|rule| rule.needs_tc_ingress());
        let rule = rules
            .find(|it| self.device.names().any(|name| it.conditions.interfaces.include(name)))?;
        Some(&rule.name)
    }

    pub fn is_container(self) -> bool {
        self.policy.container_rules.contains_key(&self.device.name)
    }

    pub fn delays_a_container(self) -> bool {
        let entry = self.policy.container_rules.get(&self.device.name);
        entry.and_then(|it| it.rule.as_ref()).is_some_and(|rule| rule.config.delays())
    }

    pub fn follows_connections(self) -> bool {
        self.device.names().any(|name| self.policy.follows_at(name))
    }

    pub fn is_defended(self) -> bool {
        self.device.names().any(|name| self.policy.defends_at(name))
    }

    pub fn clamps(self) -> bool {
        self.device.names().any(|name| self.policy.clamps_at(name))
    }

    pub fn delays(self, direction: Direction) -> bool {
        self.device.names().any(|name| self.policy.delays_at(name, direction))
    }
}
