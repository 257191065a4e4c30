//! Gives each interface the hooks and queues that the policy needs of it.

mod bypass;
mod followers;

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use shaper_common::abi::side::Direction;
use shaper_engine::report::attachment::{Attachment, Point, Queue};
use shaper_policy::{Policy, syntax::values::Hook};

use super::{
    coverage::{Coverage, Limited},
    hook_selection,
    hooks::{Hooks, Role},
    queue_size::Size,
    queues::Queues,
    site::Site,
    warnings,
};
use crate::{
    attach::netns_owner,
    bpf::{pins::Pins, programs, programs::Programs},
    host::{
        netlink::{Device, Netlink},
        topology::Topology,
    },
};

/// What to do about an interface that cannot be hooked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnFailure {
    Refuse,
    /// Nobody asked for anything, so there is nothing to refuse.
    Report,
}

pub struct Wiring {
    pub attachments: Vec<Attachment>,
    run_dir: Option<PathBuf>,
    hooks: Hooks,
    queues: Queues,
    netlink: Netlink,
    topology: Arc<Topology>,
    /// The hooks that are known to run our programs, since the devices were last listed. Each has
    /// the name of another's program that runs ahead of it, if any does.
    verified: BTreeMap<Site, Option<String>>,
    /// Why a device did not get XDP when it could have, by its index.
    xdp_refusals: BTreeMap<u32, String>,
    /// A driver may no longer run our XDP program, and only a new one makes it look again.
    xdp_is_in_doubt: bool,
    /// No policy has been settled yet.
    is_starting: bool,
}

/// What all devices share in one call of [`Wiring::attach_all`].
struct Pass<'a> {
    programs: &'a mut Programs,
    coverage: &'a Coverage<'a>,
    queue_size: Size,
    /// Once a device has needed it.
    ifb: Option<Device>,
}

impl Wiring {
    /// Finds what earlier daemons have left attached.
    pub fn open(run_dir: Option<&Path>, pins: Option<&Pins>) -> Result<Self> {
        let netlink = Netlink::open()?;
        Ok(Self {
            attachments: Vec::new(),
            run_dir: run_dir.map(Into::into),
            hooks: Hooks::find(run_dir, pins, &netlink)?,
            queues: Queues::open(run_dir)?,
            topology: Topology::new(netlink.devices()?).into(),
            verified: BTreeMap::new(),
            xdp_refusals: BTreeMap::new(),
            xdp_is_in_doubt: false,
            is_starting: true,
            netlink,
        })
    }

    pub fn sites(&self) -> BTreeMap<Site, Role> {
        self.hooks.sites().into_iter().map(|site| (site, self.hooks.role(site))).collect()
    }

    /// The devices as they were last listed.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// Lists the devices again, for the next [`Self::attach_all`].
    pub fn rescan(&mut self) -> Result<()> {
        // A device that is not listed loses its limits, so a gap in a dump must not leave it out.
        let known = Vec::from_iter(self.topology.devices().map(|device| device.index));
        let topology = Topology::new(self.netlink.devices_including(&known)?);
        self.xdp_is_in_doubt |= topology.devices().any(|new| {
            self.hooks.has((new.index, Point::Xdp))
                && self.topology.get(new.index).is_some_and(|old| may_have_lost_xdp(old, new))
        });
        self.topology = topology.into();
        self.verified.clear();
        self.xdp_refusals.retain(|index, _| self.topology.get(*index).is_some());
        Ok(())
    }

    /// Whether the other programs on our hooks call for a [`Self::rescan`].
    pub fn neighbours_need_a_look(&mut self) -> bool {
        let neighbours = &mut self.hooks.neighbours;
        neighbours.may_resume(Instant::now()) || neighbours.have_changed()
    }

    /// The next [`Self::attach_all`] gives every hook its program again.
    pub fn renew_programs(&mut self) {
        self.verified.clear();
    }

    /// The index of each device that the policy limits, in order, once with each of its names. Its
    /// primary name comes first.
    pub fn interfaces(&self, policy: &Policy) -> Vec<(u32, String)> {
        let coverage = Coverage::new(policy, &self.topology);
        let devices = coverage.limited().map(|limited| limited.device);
        devices.flat_map(|it| it.names().map(|name| (it.index, name.into()))).collect()
    }

    /// Each pair of a limited device and a limited one that is stacked on it at any height, in order.
    pub fn stacked(&self, policy: &Policy) -> Vec<(u32, u32)> {
        let coverage = Coverage::new(policy, &self.topology);
        let lowers = coverage.limited().map(|limited| limited.device);
        lowers.flat_map(|it| coverage.above(it).map(|upper| (it.index, upper.index))).collect()
    }

    /// Adds what is missing, and takes nothing away. The caller keeps the result in `attachments`.
    pub fn attach_all(
        &mut self,
        programs: &mut Programs,
        policy: &Policy,
        on_failure: OnFailure,
    ) -> Result<Vec<Attachment>> {
        self.netlink.forget_queues();
        if std::mem::take(&mut self.xdp_is_in_doubt) {
            programs.unload()?;
        }
        let topology = self.topology.clone();
        let coverage = &Coverage::new(policy, &topology);
        programs.prepare(&Vec::from_iter(BTreeSet::from_iter(
            coverage.limited().flat_map(likely_programs),
        )));
        let mut pass = Pass { programs, coverage, queue_size: Size::of(policy), ifb: None };
        let mut attachments = Vec::new();
        for limited in coverage.limited() {
            attachments.extend(self.attach(&mut pass, limited, on_failure)?);
        }
        warnings::add(&mut attachments, &self.stacked(policy), coverage, &self.netlink);
        Ok(attachments)
    }

    /// Takes away what has been added to `before`, and tells whether all of that is as it was.
    pub fn roll_back(&mut self, before: &BTreeMap<Site, Role>) -> Result<bool> {
        let added =
            BTreeSet::from_iter(self.sites().into_keys().filter(|it| !before.contains_key(it)));
        self.hooks.make_idle(&added)?;
        added.into_iter().try_for_each(|site| self.hooks.detach(&self.netlink, site))?;
        Ok(self.sites() == *before)
    }

    /// Takes away the hooks and queues that `attachments` does not list. To take native XDP away
    /// restarts a card, so under the hook `auto` it stays there, idle.
    pub fn settle(&mut self, programs: &mut Programs, policy: &Policy) -> Result<()> {
        self.is_starting = false;
        self.settle_followers(programs)?;
        let used = BTreeSet::from_iter(self.attachments.iter().flat_map(Attachment::sites));
        let unused = &self.hooks.sites() - &used;
        let idle = self.hooks.make_idle(&unused)?;
        let coverage = LazyCell::new(|| Coverage::new(policy, &self.topology));
        for site @ (device, _) in unused {
            self.verified.remove(&site);
            let stays = idle.contains(&site)
                && coverage.get(device).is_some_and(|it| {
                    it.entry.hook == Hook::Auto && it.device.virtual_kind.is_none()
                });
            if !stays {
                self.hooks.detach(&self.netlink, site)?;
            }
        }
        self.drop_unused_queues()
    }

    /// Puts back the links' pins and the records that have vanished. Tells whether any had.
    pub fn restore_files(&self) -> Result<bool> {
        let owner = netns_owner::restore(self.run_dir.as_deref())?;
        Ok(owner | self.hooks.restore_files()? | self.queues.records.restore()?)
    }

    pub fn detach_all(&mut self) -> Result<()> {
        self.hooks.detach_all(&self.netlink)?;
        self.netlink.forget_queues();
        self.queues.remove_all(&self.netlink)
    }

    fn drop_unused_queues(&mut self) -> Result<()> {
        let used = BTreeSet::from_iter(
            self.attachments.iter().flat_map(|it| &it.queues).map(|queue| queue.index),
        );
        self.netlink.forget_queues();
        self.queues.keep_only(&self.netlink, |device| used.contains(&device))
    }

    /// `None` if the device has gone since it was listed.
    fn attach(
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

    fn stranger_ahead(&self, site: Site) -> Option<&String> {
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

    fn ensure(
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

/// The large ones. A wrong guess costs only time.
fn likely_programs(limited @ Limited { device, entry, .. }: Limited) -> Vec<&'static str> {
    let is_at_xdp = match entry.hook {
        _ if entry.bypass => false,
        Hook::Auto => device.virtual_kind.is_none() && device.is_up && limited.needs_ingress(),
        hook => hook != Hook::Tc,
    };
    let inward = if is_at_xdp { programs::XDP } else { programs::LIMITERS[Direction::Ingress] };
    let outward =
        limited.is_matched(Direction::Egress).then_some(programs::LIMITERS[Direction::Egress]);
    let all = [Some(inward), outward, entry.bypass.then_some(programs::BYPASS)];
    all.into_iter().flatten().filter(|_| device.is_ethernet()).collect()
}

/// Some drivers take an MTU that their XDP cannot handle, and one drops the program at a reset.
fn may_have_lost_xdp(old: &Device, new: &Device) -> bool {
    let was_reset = old.carrier_changes != new.carrier_changes;
    old.mtu != new.mtu || was_reset && hook_selection::forgets_xdp(new)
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
