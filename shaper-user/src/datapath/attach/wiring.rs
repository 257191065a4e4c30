//! Gives each interface the hooks and queues that the policy needs of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{
    hook_selection,
    hooks::{Hooks, Point, Site},
    queues::{IFB_PREFIX, Queue, Queues, Size},
};
use crate::{
    datapath::bpf::{pins::Pins, programs::Programs},
    host::netlink::{Device, Netlink},
    policy::{
        Policy,
        syntax::values::{Direction, Hook},
    },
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

pub struct Wiring {
    pub attachments: Vec<Attachment>,
    hooks: Hooks,
    queues: Queues,
    netlink: Netlink,
    devices: Vec<Device>,
    /// The hooks that are known to run our programs, since the devices were last listed.
    verified: BTreeSet<Site>,
    /// Why a device refused XDP, by its index and MTU. An attempt can reset a real link.
    xdp_refusals: BTreeMap<(u32, u32), String>,
}

impl Wiring {
    /// Finds what earlier daemons have left attached.
    pub fn open(run_dir: Option<&Path>, pins: Option<&Pins>) -> Result<Self> {
        let netlink = Netlink::open()?;
        Ok(Self {
            attachments: Vec::new(),
            hooks: Hooks::find(run_dir, pins, &netlink)?,
            queues: Queues::new(run_dir),
            devices: netlink.devices()?,
            verified: BTreeSet::new(),
            xdp_refusals: BTreeMap::new(),
            netlink,
        })
    }

    pub fn sites(&self) -> BTreeSet<Site> {
        self.hooks.attached.clone()
    }

    /// Lists the devices again, for the next [`Self::attach_all`].
    pub fn rescan(&mut self) -> Result<()> {
        self.devices = self.netlink.devices()?;
        self.verified.clear();
        self.xdp_refusals
            .retain(|(index, _), _| self.devices.iter().any(|device| device.index == *index));
        Ok(())
    }

    /// The next [`Self::attach_all`] gives every hook its program again.
    pub fn renew_programs(&mut self) {
        self.verified.clear();
    }

    fn limited(&self, policy: &Policy) -> impl Iterator<Item = &Device> {
        let devices = self.devices.iter();
        devices
            .filter(|it| !it.name.starts_with(IFB_PREFIX) && policy.interface(&it.name).is_some())
    }

    /// The index and name of each device that the policy limits, in the order of the indices.
    pub fn interfaces(&self, policy: &Policy) -> Vec<(u32, String)> {
        self.limited(policy).map(|device| (device.index, device.name.clone())).collect()
    }

    /// Adds what is missing, and takes nothing away. The caller keeps the result in `attachments`.
    pub fn attach_all(
        &mut self,
        programs: &mut Programs,
        policy: &Policy,
        on_failure: OnFailure,
    ) -> Result<Vec<Attachment>> {
        let (devices, queue) = (Vec::from_iter(self.limited(policy).cloned()), Size::of(policy));
        devices
            .iter()
            .map(|device| self.attach(programs, device, policy, queue, on_failure))
            .collect()
    }

    /// Takes away what has been added to `before`, and tells whether all of that is still attached.
    pub fn roll_back(&mut self, before: &BTreeSet<Site>, has_policy: bool) -> Result<bool> {
        for site in &self.hooks.attached - before {
            self.detach(site)?;
        }
        if has_policy {
            self.drop_unused_queues()?;
        }
        Ok(self.hooks.attached == *before)
    }

    /// Takes away the hooks and queues that `attachments` does not list.
    pub fn settle(&mut self) -> Result<()> {
        let sites = self
            .attachments
            .iter()
            .flat_map(|it| it.attached.iter().map(|point| (it.index, *point)));
        for site in &self.hooks.attached - &sites.collect() {
            self.detach(site)?;
        }
        self.drop_unused_queues()
    }

    pub fn restore_files(&mut self) -> Result<bool> {
        Ok(false)
    }

    pub fn detach_all(&mut self) -> Result<()> {
        self.hooks.detach_all(&self.netlink)?;
        self.queues.remove_all(&self.netlink)
    }

    fn drop_unused_queues(&mut self) -> Result<()> {
        let used = BTreeSet::from_iter(
            self.attachments.iter().flat_map(|it| &it.queues).map(|queue| queue.index),
        );
        self.queues.keep_only(&self.netlink, |device| used.contains(&device))
    }

    fn attach(
        &mut self,
        programs: &mut Programs,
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
        let attached = self.attach_both_ways(programs, device, policy, &mut attachment);
        if let Err(error) = attached
            .and_then(|()| self.add_queues(programs, device, policy, queue, &mut attachment))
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
        programs: &mut Programs,
        device: &Device,
        policy: &Policy,
        attachment: &mut Attachment,
    ) -> Result<()> {
        let [ingress, egress] = [false, true].map(|egress| policy.looks_at(&device.name, egress));
        if attachment.hook == Hook::Auto {
            let objection = if egress && !ingress {
                Some("only egress is limited".into())
            } else {
                self.try_xdp(programs, device, policy)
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
                self.ensure(programs, device, point).with_context(failure)?;
                attachment.attached.push(point);
            }
        }
        Ok(())
    }

    /// Without them a rule that delays still limits, as one that polices does.
    fn add_queues(
        &mut self,
        programs: &mut Programs,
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
                .divert(programs, &self.netlink, device.index, ifb.index)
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
    fn try_xdp(
        &mut self,
        programs: &mut Programs,
        device: &Device,
        policy: &Policy,
    ) -> Option<String> {
        let known = || self.xdp_refusals.get(&(device.index, device.mtu)).cloned();
        hook_selection::objection_to_xdp(device, policy, &self.netlink).or_else(known).or_else(
            || {
                let refusal = format!("{:#}", self.ensure(programs, device, Point::Xdp).err()?);
                self.xdp_refusals.insert((device.index, device.mtu), refusal.clone());
                Some(refusal)
            },
        )
    }

    fn ensure(&mut self, programs: &mut Programs, device: &Device, point: Point) -> Result<()> {
        let site = (device.index, point);
        if !(self.verified.contains(&site) && self.hooks.attached.contains(&site)) {
            self.hooks.attach(programs, &self.netlink, device, point)?;
            self.verified.insert(site);
        }
        Ok(())
    }

    fn detach(&mut self, site: Site) -> Result<()> {
        self.verified.remove(&site);
        self.hooks.detach(&self.netlink, site)
    }
}
