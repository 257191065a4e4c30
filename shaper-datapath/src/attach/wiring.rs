//! Gives each interface the hooks and queues that the policy needs of it.

mod bypass;
mod device;
mod followers;

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use anyhow::Result;
use shaper_common::abi::side::Direction;
use shaper_engine::report::attachment::{Attachment, Point};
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
