//! Puts a policy in force in the kernel. All use of aya, netlink and `unsafe` is below here.

pub mod choice;
mod clsact;
pub mod hooks;
pub mod host;
mod ledger;
mod maps;
pub mod netlink;
pub mod pins;
mod programs;
mod region;
mod sys;
#[cfg(test)]
mod tests;
pub mod view;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result};
pub use programs::{Diagnostics, watch_readable};
use serde::{Deserialize, Serialize};

use self::{
    hooks::{Hooks, Point, Site},
    ledger::Ledger,
    maps::{Maps, Staged},
    netlink::{Device, Netlink},
    pins::Pins,
    programs::Programs,
    view::View,
};
use crate::policy::{
    Policy,
    compile::{Compiler, Dimensions},
    values::Hook,
};

#[derive(Clone, Copy, Default)]
pub struct Options {
    /// The programs report a sample of their drops.
    pub diagnose: bool,
    pub test_clock: bool,
}

/// How one interface is hooked, or why it is not.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    pub name: String,
    pub index: u32,
    pub hook: Hook,
    pub why: String,
    pub attached: Vec<Point>,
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

pub struct Datapath {
    programs: Programs,
    maps: Maps,
    hooks: Hooks,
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
        Ok(Self {
            hooks: Hooks::find(run_dir, pins, &netlink)?,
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
        if let Some(view) = &self.view {
            self.ledger.keep_only(&view.policy, &self.maps.memory);
        }
        self.maps.drop_outgrown()
    }

    pub fn detach_all(&mut self) -> Result<()> {
        self.hooks.detach_all(&self.netlink)
    }

    fn try_enforce(&mut self, policy: &Arc<Policy>, on_failure: OnFailure) -> Result<Arc<View>> {
        let devices = Vec::from_iter(
            self.devices.iter().filter(|it| policy.interface(&it.name).is_some()).cloned(),
        );
        let interfaces =
            Vec::from_iter(devices.iter().map(|device| (device.index, device.name.clone())));
        let current = self.view.clone().filter(|view| view.interfaces == interfaces);
        if current.is_none() {
            maps::name_interfaces(&mut self.programs, &interfaces)?;
        }
        let attachments = devices
            .iter()
            .map(|device| self.attach(device, policy, on_failure))
            .collect::<Result<_>>()?;
        let view = match current.filter(|view| Arc::ptr_eq(&view.policy, policy)) {
            Some(view) => view,
            None => self.publish(policy, interfaces)?,
        };
        (self.attachments, self.view) = (attachments, Some(view.clone()));
        Ok(view)
    }

    fn publish(
        &mut self,
        policy: &Arc<Policy>,
        interfaces: Vec<(u32, String)>,
    ) -> Result<Arc<View>> {
        let allotment = self.ledger.allot(policy);
        self.maps.grow_to(allotment.end)?;
        self.ledger.open_accounts(&allotment, &self.maps.memory);
        let staged = Staged::new(&self.compiler.compile(policy, &interfaces, &allotment.accounts))?;
        self.maps.publish(&staged)?;
        let (policy, memory) = (policy.clone(), self.maps.memory.clone());
        Ok(Arc::new(View {
            policy,
            interfaces,
            dimensions: self.dimensions,
            memory,
            image: staged.image,
        }))
    }

    fn attach(
        &mut self,
        device: &Device,
        policy: &Policy,
        on_failure: OnFailure,
    ) -> Result<Attachment> {
        let hook = policy.interface(&device.name).map_or(Hook::Auto, |interface| interface.hook);
        let (name, why) = (device.name.clone(), "as configured".into());
        let mut attachment =
            Attachment { name, index: device.index, hook, why, attached: Vec::new(), error: None };
        if let Err(error) = self.attach_both_ways(device, policy, &mut attachment) {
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

    fn detach(&mut self, site: Site) -> Result<()> {
        self.verified.remove(&site);
        self.hooks.detach(&self.netlink, site)
    }
}

/// The hooks that are in force with no daemon behind them, each with the name of its interface.
pub fn leftovers(run_dir: &Path) -> Result<Vec<(String, Point)>> {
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
    pins.into_iter().try_for_each(Pins::remove)
}

/// Whether the kernel accepts the programs.
pub fn try_loading() -> Result<()> {
    let mut programs = Programs::new(Dimensions::new(4, host::cpus()?), None, Options::default())?;
    programs.xdp()?;
    programs.tc(false, false).map(drop)
}
