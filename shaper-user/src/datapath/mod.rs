//! Puts a policy in force in the kernel. All use of aya, netlink and `unsafe` is below here.

mod banks;
pub mod choice;
mod clsact;
pub mod count;
pub mod home;
pub mod hooks;
pub mod host;
mod ledger;
pub mod machines;
mod maps;
pub mod names;
pub mod netlink;
pub mod notices;
mod pages;
pub mod pins;
mod programs;
pub mod queues;
mod region;
mod sys;
#[cfg(test)]
mod tests;
pub mod usage;
pub mod view;
mod wiring;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
};

use anyhow::Result;
pub use programs::{Diagnostics, watch_readable};

pub use wiring::{Attachment, OnFailure};

use self::{
    banks::Banks,
    hooks::{Hooks, Point, Site},
    ledger::Ledger,
    maps::Maps,
    netlink::{Device, Netlink},
    notices::Notices,
    pins::Pins,
    programs::Programs,
    queues::{IFB_PREFIX, Queues, Size},
    view::{View, moment},
};
use crate::policy::{
    Policy,
    compile::{Compiler, Dimensions},
};

#[derive(Clone, Copy, Default)]
pub struct Options {
    /// The programs report a sample of their drops.
    pub diagnose: bool,
    pub test_clock: bool,
}

type Preparation = dyn Fn(&View, Option<&View>) -> Result<()> + Send;

pub struct Datapath {
    programs: Programs,
    maps: Maps,
    banks: Banks,
    hooks: Hooks,
    queues: Queues,
    /// Runs on each new view, with the one before it, ahead of any packet.
    pub prepare: Box<Preparation>,
    netlink: Netlink,
    ledger: Ledger,
    compiler: Compiler,
    dimensions: Dimensions,
    devices: Vec<Device>,
    /// The hooks that are known to run our programs, since the devices were last listed.
    verified: BTreeSet<Site>,
    /// Why a device refused XDP, by its index and MTU. An attempt can reset a real link.
    xdp_refusals: BTreeMap<(u32, u32), String>,
    pub attachments: Vec<Attachment>,
    view: Option<Arc<View>>,
}

impl Datapath {
    /// Takes over what is pinned, and changes nothing that packets can see.
    pub fn open(
        run_dir: Option<&Path>,
        pins: Option<&Pins>,
        max_flows: u32,
        options: Options,
    ) -> Result<Self> {
        pins.iter().try_for_each(|pins| pins.claim())?;
        let dimensions = Dimensions::new(max_flows, host::cpus()?);
        let netlink = Netlink::open()?;
        let mut programs = Programs::new(dimensions, pins, options)?;
        let maps = Maps::new(&mut programs, dimensions, pins)?;
        let banks = Banks::open(&mut programs, pins)?;
        // Our programs go in while the last daemon's policy is still in force.
        programs.staged = banks.header_in_force()?.is_some_and(|header| header.is_staged != 0);
        Ok(Self {
            banks,
            hooks: Hooks::find(run_dir, pins, &netlink)?,
            queues: Queues::new(run_dir),
            prepare: Box::new(|_, _| Ok(())),
            ledger: Ledger::read(&maps.memory, dimensions),
            compiler: Compiler::new(dimensions, maps.secret),
            devices: netlink.devices()?,
            verified: BTreeSet::new(),
            xdp_refusals: BTreeMap::new(),
            attachments: Vec::new(),
            view: None,
            programs,
            maps,
            netlink,
            dimensions,
        })
    }

    pub fn is_attached(&self) -> bool {
        !self.hooks.attached.is_empty()
    }

    pub fn take_diagnostics(&mut self) -> Option<Diagnostics> {
        self.programs.diagnostics.take()
    }

    pub fn notices(&mut self) -> Result<Notices> {
        Notices::new(&mut self.programs)
    }

    /// Lists the devices again, for the next [`Self::enforce`].
    pub fn rescan(&mut self) -> Result<()> {
        self.devices = self.netlink.devices()?;
        self.verified.clear();
        self.xdp_refusals
            .retain(|(index, _), _| self.devices.iter().any(|device| device.index == *index));
        Ok(())
    }

    /// On success every packet sees the new policy, and on failure every packet the old one. What
    /// only the old one needs stays until [`Self::settle`].
    pub fn enforce(&mut self, policy: &Arc<Policy>, on_failure: OnFailure) -> Result<Arc<View>> {
        let before = self.hooks.attached.clone();
        let outcome = self.try_enforce(policy, on_failure);
        if outcome.is_err() {
            for site in &self.hooks.attached - &before {
                self.detach(site)?;
            }
            if self.view.is_some() {
                self.drop_unused_queues()?;
            }
            // Brings back an XDP program that had to make room for the other kind.
            if let Some(view) = self.view.clone().filter(|_| self.hooks.attached != before) {
                self.try_enforce(&view.policy, OnFailure::Report)?;
            }
        }
        outcome
    }

    /// Takes away the hooks and accounts that the policy in force does not use.
    pub fn settle(&mut self) -> Result<()> {
        let sites = self
            .attachments
            .iter()
            .flat_map(|it| it.attached.iter().map(|point| (it.index, *point)));
        for site in &self.hooks.attached - &sites.collect() {
            self.detach(site)?;
        }
        self.drop_unused_queues()?;
        if let Some(view) = &self.view {
            self.ledger.keep_only(&view.policy, &self.maps.memory);
            names::keep_only(&mut self.programs, &view.interfaces)?;
        }
        self.maps.drop_outgrown()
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

    fn try_enforce(&mut self, policy: &Arc<Policy>, on_failure: OnFailure) -> Result<Arc<View>> {
        let devices = Vec::from_iter(
            self.devices
                .iter()
                .filter(|it| {
                    !it.name.starts_with(IFB_PREFIX) && policy.interface(&it.name).is_some()
                })
                .cloned(),
        );
        let interfaces =
            Vec::from_iter(devices.iter().map(|device| (device.index, device.name.clone())));
        let current = self.view.clone().filter(|view| view.interfaces == interfaces);
        if current.is_none() {
            names::introduce(&mut self.programs, &interfaces)?;
        }
        self.choose_programs(policy);
        let queue = Size::of(policy);
        let attachments = devices
            .iter()
            .map(|device| self.attach(device, policy, queue, on_failure))
            .collect::<Result<_>>()?;
        let view = match current.filter(|view| Arc::ptr_eq(&view.policy, policy)) {
            Some(view) => view,
            None => self.publish(policy, interfaces, on_failure)?,
        };
        (self.attachments, self.view) = (attachments, Some(view.clone()));
        Ok(view)
    }

    /// Programs with stages run any policy, so they go in ahead of the first that needs them, and stay.
    fn choose_programs(&mut self, policy: &Policy) {
        if !self.programs.staged && policy.is_staged() {
            self.programs.staged = true;
            self.verified.clear();
        }
    }

    fn publish(
        &mut self,
        policy: &Arc<Policy>,
        interfaces: Vec<(u32, String)>,
        on_failure: OnFailure,
    ) -> Result<Arc<View>> {
        let view = self.stage(policy, interfaces)?;
        match (self.prepare)(&view, self.view.as_deref()) {
            Err(error) if on_failure == OnFailure::Report => tracing::error!("{error:#}"),
            prepared => prepared?,
        }
        self.banks.publish(view.image())?;
        Ok(Arc::new(view))
    }

    /// What is pinned, as seen under a policy, which is not put in force.
    pub fn inspect(&mut self, policy: &Arc<Policy>) -> Result<View> {
        self.stage(policy, Vec::new())
    }

    fn stage(&mut self, policy: &Arc<Policy>, interfaces: Vec<(u32, String)>) -> Result<View> {
        if policy.treatments().any(|it| it.extras.quota.is_some() && !it.scope.parts.is_empty()) {
            self.maps.ensure_shelves(policy.settings.quota_order())?;
        }
        interfaces.iter().for_each(|(_, name)| self.maps.memory.names.learn(name));
        let allotment = self.ledger.allot(policy);
        self.maps.grow_to(allotment.end)?;
        self.ledger.open_accounts(&allotment, &self.maps.memory);
        let image = self.compiler.compile(policy, &interfaces, &allotment.accounts, moment());
        let (policy, memory, pool_accounts) =
            (policy.clone(), self.maps.memory.clone(), allotment.of_pools(policy));
        Ok(View { policy, interfaces, dimensions: self.dimensions, memory, image, pool_accounts })
    }
}

/// The hooks that are in force with no daemon behind them, each with the name of its interface.
pub fn leftovers(run_dir: &Path) -> Result<Vec<(String, Point)>> {
    if !home::is_here(run_dir)? {
        return Ok(Vec::new());
    }
    let netlink = Netlink::open()?;
    let (hooks, devices) =
        (Hooks::find(Some(run_dir), Pins::find(run_dir).as_ref(), &netlink)?, netlink.devices()?);
    let name = |index| {
        devices.iter().find(|device| device.index == index).map(|device| device.name.clone())
    };
    Ok(hooks.attached.iter().filter_map(|&(index, point)| Some((name(index)?, point))).collect())
}

/// Removes all that any daemon of this run directory has left in the kernel.
pub fn remove(run_dir: &Path) -> Result<()> {
    let (netlink, pins) = (Netlink::open()?, Pins::find(run_dir));
    Hooks::find(Some(run_dir), pins.as_ref(), &netlink)?.detach_all(&netlink)?;
    Queues::new(Some(run_dir)).remove_all(&netlink)?;
    pins.into_iter().try_for_each(Pins::remove)?;
    home::release(run_dir);
    Ok(())
}

/// Whether the kernel accepts the programs.
pub fn try_loading() -> Result<()> {
    let mut programs = Programs::new(Dimensions::new(4, host::cpus()?), None, Options::default())?;
    programs.xdp()?;
    programs.tc(false, false).map(drop)
}
