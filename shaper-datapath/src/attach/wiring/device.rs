//! Attaches the hooks and queues of one device, and decides which failures refuse a change.

use anyhow::{Context, Result, anyhow, bail, ensure};
use shaper_common::abi::side::Direction;
use shaper_engine::report::attachment::{Attachment, Point, Queue};
use shaper_policy::syntax::values::Hook;

use super::{OnFailure, Pass, Wiring};
use crate::{
    attach::{coverage::Limited, hook_selection, hooks::Role, site::Site},
    bpf::programs::Programs,
    host::netlink::Device,
};

impl Wiring {
    /// `None` if the device has gone since it was listed.
    pub(super) fn attach(
        &mut self,
        pass: &mut Pass,
        limited @ Limited { device, entry, .. }: Limited,
        on_failure: OnFailure,
    ) -> Result<Option<Attachment>> {
        let mut attachment = unattached(device, entry.hook);
        // One container must not keep a daemon from starting, and so lift the limits of all.
        let is_restored = self.is_starting && limited.is_container();
        let on_failure = if is_restored { OnFailure::Report } else { on_failure };
        if let Some(why) = hook_selection::objection_to_any(device, limited.needs_ingress()) {
            let message = format!("cannot limit {}: {why}", device.name);
            // A wildcard also meets devices that nobody uses, such as the `gre0` of every namespace.
            if entry.name.is_literal() && self.must_refuse(&message, on_failure) {
                bail!(message);
            }
            return Ok(Some(Attachment { error: Some(message), ..attachment }));
        }
        let was_hooked = self.is_hooked(device);
        let hooked = self.add_hooks(pass, limited, &mut attachment);
        if hooked.is_ok() {
            self.add_followers(pass.programs, limited, &mut attachment);
        }
        let mut wired = hooked.and_then(|()| self.add_queues(pass, limited, &mut attachment));
        if let Some(failure) = self.shadowed(limited, &attachment).filter(|_| wired.is_ok()) {
            // To refuse would not bring a hook that is already there any further ahead.
            if was_hooked {
                attachment.error = Some(failure);
            } else {
                wired = Err(anyhow!(failure));
            }
        }
        if let Err(error) = wired {
            let message = format!("{error:#}");
            if self.netlink.is_gone(device.index) {
                return Ok(None);
            } else if self.must_refuse(&message, on_failure) {
                return Err(error);
            }
            attachment.error = Some(message);
        }
        if entry.bypass {
            self.add_bypass(pass, device, &mut attachment);
        }
        Ok(Some(attachment))
    }

    fn is_hooked(&self, device: &Device) -> bool {
        Point::ALL.into_iter().any(|point| self.hooks.has((device.index, point)))
    }

    pub(super) fn stranger_ahead(&self, site: Site) -> Option<&String> {
        self.verified.get(&site)?.as_ref()
    }

    /// Why packets may never reach a hook that the limits of the device need.
    fn shadowed(&self, limited: Limited, attachment: &Attachment) -> Option<String> {
        let Attachment { name, index, attached, .. } = attachment;
        let is_needed = |point: &&Point| match point {
            Point::Divert => false,
            Point::TcIngress => limited.needs_ingress(),
            _ => true,
        };
        attached.iter().filter(is_needed).find_map(|&point| {
            let (stranger, point) = (self.stranger_ahead((*index, point))?, point.name());
            Some(format!(
                "cannot limit {name} at {point}: {stranger} stays ahead of shaper, and what it \
                 accepts is not limited; give it a later place, such as priority 2"
            ))
        })
    }

    /// A failure that was there before is no reason to refuse a change.
    fn must_refuse(&self, failure: &str, on_failure: OnFailure) -> bool {
        on_failure == OnFailure::Refuse
            && !self.attachments.iter().any(|it| it.error.as_deref() == Some(failure))
    }

    fn add_hooks(
        &mut self,
        pass: &mut Pass,
        limited @ Limited { device, .. }: Limited,
        attachment: &mut Attachment,
    ) -> Result<()> {
        if limited.entry.bypass {
            (attachment.hook, attachment.why) =
                (Hook::Tc, "it limits what does not bypass the bridge".into());
        } else if attachment.hook == Hook::Auto {
            let objection = hook_selection::objection_to_xdp(limited, pass.coverage, &self.netlink)
                .or_else(|| self.try_xdp(pass.programs, device));
            (attachment.hook, attachment.why) = match objection {
                Some(objection) => (Hook::Tc, objection),
                None => (Hook::Xdp, "its driver offers it, and it is the fastest".into()),
            };
        }
        // The policy's check cannot know which names belong to one device.
        if let Some(rule) = limited.rule_that_needs_tc().filter(|_| attachment.hook != Hook::Tc) {
            bail!("XDP cannot match rule `{rule}`: give {} the hook `auto` or `tc`", device.name);
        }
        let inward = match attachment.hook {
            Hook::Xdp => Point::Xdp,
            Hook::XdpGeneric => Point::XdpGeneric,
            Hook::Tc | Hook::Auto => Point::TcIngress,
        };
        let mut hook = |point: Point| {
            let cure = if point.is_xdp() { " (hook `auto` or `tc` would do)" } else { "" };
            let failure = || format!("cannot attach to {} at {}{cure}", device.name, point.name());
            self.ensure(pass.programs, device, point, Role::Limiter).with_context(failure)?;
            attachment.attached.push(point);
            anyhow::Ok(())
        };
        // Bans use a forced hook too, since a move from XDP and back restarts a card twice.
        let inward = (limited.needs_ingress() || limited.enforces_bans()).then_some(inward);
        let ingress = inward.map_or(Ok(()), &mut hook);
        // The failure may only be reported, and then the limits have to hold all the same.
        let has_fallen_back =
            ingress.is_err() && inward.is_some_and(Point::is_xdp) && hook(Point::TcIngress).is_ok();
        let is_matched = limited.is_matched(Direction::Egress);
        let egress = if is_matched { hook(Point::TcEgress) } else { Ok(()) };
        if limited.needs_ingress() {
            return ingress.and(egress);
        }
        // Only bans need the way in, and there may be none, so it is no reason to refuse the limits.
        let failure = ingress.err().filter(|_| !has_fallen_back).map(|it| format!("{it:#}"));
        let stranger = self
            .stranger_ahead((device.index, Point::TcIngress))
            .filter(|_| attachment.attached.contains(&Point::TcIngress));
        let why = failure.or_else(|| stranger.map(|it| format!("{it} stays ahead of shaper")));
        let warning = why.map(|why| format!("bans may not hold on {}: {why}", device.name));
        attachment.warnings.extend(warning);
        egress
    }

    /// Without them a rule that delays still limits, as one that polices does.
    fn add_queues(
        &mut self,
        pass: &mut Pass,
        limited @ Limited { device, entry, .. }: Limited,
        attachment: &mut Attachment,
    ) -> Result<()> {
        let name = &device.name;
        let failure = |direction| move || format!("cannot delay the {direction} of {name}");
        if limited.delays(Direction::Ingress) {
            ensure!(
                attachment.hook == Hook::Tc,
                "XDP cannot delay: give {name} the hook `auto` or `tc`"
            );
            let diverted = self.divert(pass, device);
            attachment.queues.extend(pass.ifb.as_ref().map(|it| queue(Direction::Ingress, it)));
            diverted.with_context(failure("ingress"))?;
            attachment.attached.push(Point::Divert);
            // We cannot go ahead of it: back from the IFB, a packet would skip it and all that it enforces.
            if let Some(stranger) = self.stranger_ahead((device.index, Point::Divert)) {
                let why = format!("what {stranger} accepts does not reach shaper's queue");
                // A container is then policed, with a capacity to suit that.
                ensure!(!limited.delays_a_container(), "{}: {why}", failure("ingress")());
                attachment.warnings.push(format!("{why}, and is policed instead of delayed"));
            }
        }
        if limited.delays(Direction::Egress) {
            // Even if it fails, since the record of what was there must stay.
            attachment.queues.push(queue(Direction::Egress, device));
            self.queues
                .install(&self.netlink, device, pass.queue_size, entry.replace_qdisc)
                .with_context(failure("egress"))?;
        }
        Ok(())
    }

    /// Sends a device's delayed packets through the IFB.
    fn divert(&mut self, pass: &mut Pass, device: &Device) -> Result<()> {
        let netlink = &self.netlink;
        let ifb = pass.ifb.take().map_or_else(|| self.queues.ifb(netlink, pass.queue_size), Ok)?;
        let (site, ifb) = ((device.index, Point::Divert), pass.ifb.insert(ifb).index);
        if !self.is_verified(site) {
            self.hooks.divert(pass.programs, netlink, device.index, ifb)?;
            self.verified.insert(site, self.hooks.stranger_ahead(netlink, site)?);
        }
        Ok(())
    }

    /// Attaches native XDP, or says why not. That restarts a card, so it gets XDP only as its first hook.
    fn try_xdp(&mut self, programs: &mut Programs, device: &Device) -> Option<String> {
        let has_xdp = self.hooks.has((device.index, Point::Xdp));
        let refusal = if !has_xdp && self.is_hooked(device) {
            let earlier = self.xdp_refusals.get(&device.index).cloned();
            return earlier.or_else(|| Some("a move to XDP would restart it".into()));
        } else if !has_xdp && let Some(why) = hook_selection::objection_to_starting_xdp(device) {
            why.into()
        } else {
            self.xdp_refusals.remove(&device.index);
            format!("{:#}", self.ensure(programs, device, Point::Xdp, Role::Limiter).err()?)
        };
        self.xdp_refusals.insert(device.index, refusal.clone());
        Some(refusal)
    }

    fn is_verified(&self, site: Site) -> bool {
        self.verified.contains_key(&site) && self.hooks.has(site)
    }

    pub(super) fn ensure(
        &mut self,
        programs: &mut Programs,
        device: &Device,
        point: Point,
        role: Role,
    ) -> Result<()> {
        let site = (device.index, point);
        if self.is_verified(site) && self.hooks.role(site) == role {
            return Ok(());
        }
        self.verified.remove(&site);
        let mut attach = || {
            self.hooks.attach(programs, &self.netlink, device, point, role)?;
            let stranger =
                (!point.is_xdp()).then(|| self.hooks.stranger_ahead(&self.netlink, site));
            anyhow::Ok(stranger.transpose()?.flatten())
        };
        // A stranger may have come only while we were attaching.
        let stranger = if attach()?.is_some() { attach()? } else { None };
        self.verified.insert(site, stranger);
        Ok(())
    }
}

fn unattached(device: &Device, hook: Hook) -> Attachment {
    Attachment {
        name: device.name.clone(),
        alternative_names: device.alternative_names.clone(),
        index: device.index,
        hook,
        why: "as configured".into(),
        attached: Vec::new(),
        following: Vec::new(),
        queues: Vec::new(),
        bypass: None,
        error: None,
        warnings: Vec::new(),
    }
}

fn queue(direction: Direction, on: &Device) -> Queue {
    Queue { direction: direction.into(), device: on.name.clone(), index: on.index }
}
