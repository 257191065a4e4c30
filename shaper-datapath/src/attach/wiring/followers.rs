//! Clamping and flood defence have to see a flow both ways. A direction that no limit needs gets the
//! *follower*, a program that follows connections and applies no rule.
//!
//! A hook changes between the two programs in one step. It gets the one that limits before a new
//! policy is in force, and loses it only afterwards, so that neither policy has a gap.

use anyhow::{Result, bail, ensure};
use shaper_common::abi::side::Direction;
use shaper_engine::report::attachment::{Attachment, Point};
use tracing::warn;

use super::Wiring;
use crate::{
    attach::{coverage::Limited, hooks::Role},
    bpf::programs::Programs,
    host::netlink::{Device, Framing},
};

impl Wiring {
    /// The limits hold without a follower, so a failure is only a warning.
    pub(super) fn add_followers(
        &mut self,
        programs: &mut Programs,
        limited @ Limited { device, .. }: Limited,
        attachment: &mut Attachment,
    ) {
        for (direction, point) in
            [(Direction::Ingress, Point::TcIngress), (Direction::Egress, Point::TcEgress)]
        {
            let is_hooked = attachment.attached.iter().any(|it| it.direction() == direction);
            if is_hooked || !limited.follows_connections() {
                continue;
            }
            let followed = self.follow(programs, device, point).and_then(|()| {
                attachment.following.push(point);
                match self.stranger_ahead((device.index, point)) {
                    Some(stranger) => bail!("{stranger} stays ahead of shaper"),
                    None => Ok(()),
                }
            });
            attachment.warnings.extend(followed.err().map(|why| failure(point, &why)));
        }
    }

    fn follow(&mut self, programs: &mut Programs, device: &Device, point: Point) -> Result<()> {
        ensure!(
            device.framing != Framing::Ipsec || point == Point::TcEgress,
            "the incoming frames of an IPsec interface keep another device's link header"
        );
        let site = (device.index, point);
        if self.hooks.has(site) && self.hooks.role(site) == Role::Limiter {
            // The policy in force may still need it, so the swap waits for `settle_followers`.
            return programs.follower(point.direction(), !device.is_ethernet()).map(drop);
        }
        self.ensure(programs, device, point, Role::Follower)
    }

    /// Gives the follower to the hooks that the last policy needed for its limits.
    pub(super) fn settle_followers(&mut self, programs: &mut Programs) -> Result<()> {
        let topology = self.topology.clone();
        let sites = self.attachments.iter().flat_map(|it| {
            it.following.iter().filter_map(|point| Some((topology.get(it.index)?, *point)))
        });
        for (device, point) in Vec::from_iter(sites) {
            if let Err(why) = self.ensure(programs, device, point, Role::Follower) {
                warn!("{}: {}", device.name, failure(point, &why));
                // The program that is there would apply rules that are not meant for it.
                self.hooks.detach(&self.netlink, (device.index, point))?;
            }
        }
        Ok(())
    }
}

fn failure(point: Point, why: &anyhow::Error) -> String {
    format!(
        "TCP may not be clamped, nor flows proven, since they cannot be followed at {}: {why:#}",
        point.name()
    )
}
