//! Gives both ports of a bridge the XDP program that [bypasses](crate::bypass) it.

use std::io;

use anyhow::{Context, Result, ensure};
use shaper_common::abi::side::Direction;
use shaper_engine::report::attachment::{Attachment, Bypass, Point};

use super::{Pass, Wiring};
use crate::{
    attach::hooks::Role,
    bypass::obstacles::{Crossing, Ours},
    host::netlink::{Device, Netlink},
};

impl Wiring {
    /// The limits hold without it, so a failure is only reported.
    pub(super) fn add_bypass(
        &mut self,
        pass: &mut Pass,
        device: &Device,
        attachment: &mut Attachment,
    ) {
        let mut bypass = Bypass::default();
        let added = self.hook_both_ports(pass, device, &mut bypass);
        bypass.why = added.err().map(|why| format!("{why:#}"));
        attachment.bypass = Some(bypass);
    }

    /// A port keeps its program if the other refuses it, or each try would restart its card twice.
    fn hook_both_ports(
        &mut self,
        pass: &mut Pass,
        device: &Device,
        bypass: &mut Bypass,
    ) -> Result<()> {
        let crossing @ Crossing { other, .. } = Crossing::of(device, pass.coverage.topology)?;
        bypass.other_port = Some(other.name.clone());
        ensure!(
            !pass.coverage.includes(other),
            "the policy also names {}, the other port; name only one",
            other.name
        );
        let outcomes = crossing.ports().map(|port @ Device { name, .. }| {
            // XDP could get in the way of setting the card up.
            ensure!(
                port.is_up || self.hooks.has((port.index, Point::Xdp)),
                "the port {name} is down"
            );
            self.ensure(pass.programs, port, Point::Xdp, Role::Bypass)
                .with_context(|| format!("cannot attach to {name} at XDP"))?;
            bypass.hooked.push(port.index);
            Ok(())
        });
        outcomes.into_iter().collect()
    }

    pub fn netlink(&self) -> &Netlink {
        &self.netlink
    }

    /// Whether the device's program at TC applies rules, and does not only follow connections.
    pub fn limits_at_tc(&self, device: u32, direction: Direction) -> bool {
        let site = (device, [Point::TcIngress, Point::TcEgress][direction]);
        self.hooks.has(site) && self.hooks.role(site) == Role::Limiter
    }

    pub fn ours_on(&self, device: u32) -> io::Result<Ours> {
        let points = [Point::TcIngress, Point::TcEgress].into_iter();
        let programs =
            points.filter_map(|point| self.hooks.program_id((device, point)).transpose());
        Ok(Ours { programs: programs.collect::<Result<_, _>>()?, qdisc: Some(self.queues.handle) })
    }
}
