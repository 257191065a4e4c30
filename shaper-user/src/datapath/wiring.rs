//! Gives one interface the hooks and queues that the policy needs of it.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{
    Datapath, choice,
    hooks::{Point, Site},
    netlink::Device,
    queues::{Queue, Size},
};
use crate::policy::{
    Policy,
    values::{Direction, Hook},
};

/// How one interface is hooked, or why it is not.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    pub name: String,
    pub index: u32,
    pub hook: Hook,
    pub why: String,
    pub attached: Vec<Point>,
    pub queues: Vec<Queue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// What to do about an interface that cannot be hooked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnFailure {
    Refuse,
    /// Nobody asked for anything, so there is nothing to refuse.
    Report,
}

impl Datapath {
    pub(super) fn attach(
        &mut self,
        device: &Device,
        policy: &Policy,
        queue: Size,
        on_failure: OnFailure,
    ) -> Result<Attachment> {
        let hook = policy.interface(&device.name).map_or(Hook::Auto, |interface| interface.hook);
        let (name, why) = (device.name.clone(), "as configured".into());
        let mut attachment = Attachment {
            name,
            index: device.index,
            hook,
            why,
            attached: Vec::new(),
            queues: Vec::new(),
            error: None,
        };
        let attached = self.attach_both_ways(device, policy, &mut attachment);
        if let Err(error) =
            attached.and_then(|()| self.add_queues(device, policy, queue, &mut attachment))
        {
            let message = format!("{error:#}");
            let is_known = self.attachments.iter().any(|it| it.error.as_ref() == Some(&message));
            let is_gone = !self.netlink.devices()?.iter().any(|it| it.index == device.index);
            if on_failure == OnFailure::Refuse && !is_known && !is_gone {
                return Err(error);
            }
            attachment.error = Some(message);
        }
        Ok(attachment)
    }

    fn attach_both_ways(
        &mut self,
        device: &Device,
        policy: &Policy,
        attachment: &mut Attachment,
    ) -> Result<()> {
        let [ingress, egress] = [false, true].map(|egress| policy.looks_at(&device.name, egress));
        if attachment.hook == Hook::Auto {
            let objection = if egress && !ingress {
                Some("only egress is limited".into())
            } else {
                self.try_xdp(device, policy)
            };
            attachment.hook = if objection.is_some() { Hook::Tc } else { Hook::Xdp };
            attachment.why =
                objection.unwrap_or_else(|| "its driver offers it, and it is the fastest".into());
        }
        let (inward, cure) = match attachment.hook {
            Hook::Xdp => (Point::Xdp, " (hook `auto` or `tc` would do)"),
            Hook::XdpGeneric => (Point::XdpGeneric, " (hook `auto` or `tc` would do)"),
            Hook::Tc | Hook::Auto => (Point::TcIngress, ""),
        };
        // With no rule at all the way in stays hooked, so that unmatched packets are counted.
        for (point, wanted, cure) in
            [(inward, ingress || !egress, cure), (Point::TcEgress, egress, "")]
        {
            if wanted {
                let failure =
                    || format!("cannot attach to {} at {}{cure}", device.name, point.name());
                self.ensure(device, point).with_context(failure)?;
                attachment.attached.push(point);
            }
        }
        Ok(())
    }

    /// Without them a rule that delays still limits, as one that polices does.
    fn add_queues(
        &mut self,
        device: &Device,
        policy: &Policy,
        size: Size,
        attachment: &mut Attachment,
    ) -> Result<()> {
        let failure =
            |direction| move || format!("cannot delay the {direction} of {}", device.name);
        let queue =
            |direction, on: &Device| Queue { direction, device: on.name.clone(), index: on.index };
        if policy.delays_at(&device.name, false) {
            ensure!(
                attachment.hook == Hook::Tc,
                "XDP cannot delay: give {} the hook `auto` or `tc`",
                device.name
            );
            let ifb = self.queues.ifb(&self.netlink, size).with_context(failure("ingress"))?;
            attachment.queues.push(queue(Direction::Ingress, &ifb));
            self.hooks
                .divert(&mut self.programs, &self.netlink, device.index, ifb.index)
                .with_context(failure("ingress"))?;
            attachment.attached.push(Point::Divert);
        }
        if policy.delays_at(&device.name, true) {
            let may_replace =
                policy.interface(&device.name).is_some_and(|interface| interface.replace_qdisc);
            // Even if it fails, since the record of what was there must stay.
            attachment.queues.push(queue(Direction::Egress, device));
            self.queues
                .install(&self.netlink, device, size, may_replace)
                .with_context(failure("egress"))?;
        }
        Ok(())
    }

    /// Attaches native XDP, or says why not.
    fn try_xdp(&mut self, device: &Device, policy: &Policy) -> Option<String> {
        let known = || self.xdp_refusals.get(&(device.index, device.mtu)).cloned();
        choice::objection_to_xdp(device, policy, &self.netlink).or_else(known).or_else(|| {
            let refusal = format!("{:#}", self.ensure(device, Point::Xdp).err()?);
            self.xdp_refusals.insert((device.index, device.mtu), refusal.clone());
            Some(refusal)
        })
    }

    fn ensure(&mut self, device: &Device, point: Point) -> Result<()> {
        let site = (device.index, point);
        if !(self.verified.contains(&site) && self.hooks.attached.contains(&site)) {
            self.hooks.attach(&mut self.programs, &self.netlink, device, point)?;
            self.verified.insert(site);
        }
        Ok(())
    }

    pub(super) fn detach(&mut self, site: Site) -> Result<()> {
        self.verified.remove(&site);
        self.hooks.detach(&self.netlink, site)
    }
}
