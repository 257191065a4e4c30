//! Puts a policy in force in the kernel. All use of aya is in this crate.

#![doc(hidden)]

pub mod attach;
pub mod bpf;
pub mod bypass;
mod cgroups;
pub mod host;
mod migration;

use std::{path::Path, sync::Arc};

use anyhow::Result;
use shaper_common::{
    abi::{counters::HostCounter, quota::SLOTS, side::Direction},
    features::Features,
};
use shaper_engine::{
    clock::{moment, now},
    memory::slot_allocator::SlotAllocator,
    report::attachment::Attachment,
    text::counted,
    view::View,
};
use shaper_policy::{
    Policy,
    compile::{Compiler, Dimensions, Host},
};
use tracing::{error, warn};

pub use self::{
    attach::wiring::OnFailure,
    bpf::programs::{Diagnostics, Options, watch_readable},
};
use self::{
    attach::wiring::Wiring,
    bpf::{
        interfaces, maps::Maps, notices::Notices, pinned::Pinned, pins::Pins,
        policy_buffers::PolicyBuffers, programs::Programs,
    },
    bypass::Bypasses,
    cgroups::{Cgroups, Found},
    migration::Migration,
};

/// Hears of each switch from one policy to another.
pub trait SwitchObserver: Send + Sync {
    /// No packet has seen `next` yet. An error calls the switch off.
    fn before_switch(&self, next: &View) -> Result<()>;
    /// Follows each call of the above, with the view that is in force. The slots of the one before
    /// are still as its last packet left them.
    fn after_switch(&self, in_force: Option<&Arc<View>>);
}

pub struct Datapath {
    pub wiring: Wiring,
    pub cgroups: Cgroups,
    pub observer: Option<Arc<dyn SwitchObserver>>,
    pub programs: Programs,
    pub maps: Maps,
    pub bypasses: Bypasses,
    buffers: PolicyBuffers,
    pub allocator: SlotAllocator,
    pub compiler: Compiler,
    pinned: Pinned,
    migration: Option<Migration>,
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
        // Each page of each map takes a descriptor, and many subscribers take thousands of pages.
        host::allow_many_files().ok();
        pins.iter().try_for_each(|pins| pins.claim())?;
        let (dimensions, pinned) =
            (Dimensions::new(max_flows, host::cpus()?), Pinned::new(pins.map(Pins::maps)));
        let migration = pins.map(|pins| Migration::open(pins, &pinned)).transpose()?.flatten();
        if migration.is_none() {
            migration::forget_progress(&pinned)?;
        }
        let mut programs = Programs::new(dimensions, &pinned, options)?;
        let buffers = PolicyBuffers::open(&mut programs, &pinned)?;
        let in_force = buffers.in_force()?;
        let maps =
            Maps::new(&mut programs, dimensions, &pinned, in_force.map(|it| it.0.quota_order))?;
        // Our programs go in while the last daemon's policy is still in force.
        programs.fit(in_force.map_or(Features::ALWAYS, |it| it.1))?;
        // An earlier daemon may have died while it watched.
        maps.memory.host[0].watched.iter().for_each(|id| id.set(0));
        maps.memory.host[0].download_directions.set(0);
        Ok(Self {
            bypasses: Bypasses::new(&mut programs)?,
            wiring: Wiring::open(run_dir, pins)?,
            cgroups: Cgroups::default(),
            observer: None,
            allocator: SlotAllocator::read(&maps.memory, dimensions),
            compiler: Compiler::new(dimensions, maps.secret),
            view: None,
            programs,
            maps,
            buffers,
            pinned,
            migration,
        })
    }

    pub fn take_diagnostics(&mut self) -> Option<Diagnostics> {
        self.programs.diagnostics.take()
    }

    pub fn notices(&mut self) -> Result<Notices> {
        Notices::new(&mut self.programs)
    }

    /// On success every packet sees the new policy, and on failure every packet the old one. What
    /// only the old one needs stays until [`Self::settle`].
    pub fn enforce(&mut self, policy: &Arc<Policy>, on_failure: OnFailure) -> Result<Arc<View>> {
        let before = self.wiring.sites();
        let outcome = self.try_enforce(policy, on_failure);
        if outcome.is_err() {
            let is_whole = self.wiring.roll_back(&before)?;
            if let Some(view) = self.view.clone() {
                // Brings back an XDP program that had to make room for the other kind.
                if !is_whole {
                    self.try_enforce(&view.policy, OnFailure::Report)?;
                }
                self.wiring.settle(&mut self.programs, &view.policy)?;
            }
        }
        outcome
    }

    /// Takes away the hooks, slots and maps that the policy in force does not use.
    pub fn settle(&mut self) -> Result<()> {
        let Some(view) = &self.view.clone() else { return Ok(()) };
        self.wiring.settle(&mut self.programs, &view.policy)?;
        self.supervise_bypasses()?;
        if let Some(migration) = self.migration.take() {
            self.buffers.wait_for_programs()?;
            migration.finish(view, &self.pinned)?;
        }
        self.allocator.keep_only(&view.policy, &self.maps.memory);
        interfaces::keep_only(&mut self.programs, &view.host.interfaces)?;
        self.maps.drop_outgrown(view.header().quota_order)
    }

    /// Call it every second, or frames take the bridge. It updates the wiring's attachments.
    pub fn supervise_bypasses(&mut self) -> Result<()> {
        let mut attachments = std::mem::take(&mut self.wiring.attachments);
        let supervised = self.supervise(&mut attachments);
        self.wiring.attachments = attachments;
        supervised
    }

    fn supervise(&mut self, attachments: &mut [Attachment]) -> Result<()> {
        let lost = self.bypasses.supervise(&mut self.programs, &self.wiring, attachments)?;
        self.view.iter().for_each(|view| view.count(HostCounter::BypassLost, lost));
        Ok(())
    }

    /// Puts back the pins and records that have vanished from the run directory. Tells whether any had.
    pub fn restore_files(&self) -> Result<bool> {
        Ok(self.pinned.restore()? | self.wiring.restore_files()?)
    }

    fn try_enforce(&mut self, policy: &Arc<Policy>, on_failure: OnFailure) -> Result<Arc<View>> {
        let Found { cgroups, warnings } = match self.cgroups.find(policy) {
            Err(error) if on_failure == OnFailure::Report => {
                Found { warnings: vec![format!("{error:#}")], ..Found::default() }
            }
            found => found?,
        };
        let interfaces = self.wiring.interfaces(policy);
        let network = |index: u32| Some((index, self.wiring.topology().get(index)?.network?));
        let host = Host {
            networks: interfaces.iter().filter_map(|it| network(it.0)).collect(),
            interfaces,
            are_stacked: !self.wiring.stacked(policy).is_empty(),
            cgroups,
        };
        let current = self.view.clone().filter(|view| view.host == host);
        if current.is_none() {
            interfaces::introduce(&mut self.programs, &host.interfaces)?;
            interfaces::set_networks(&mut self.programs, &host.networks)?;
        }
        let current = current.filter(|view| Arc::ptr_eq(&view.policy, policy));
        let mut is_published = current.is_some();
        let view = current.map_or_else(|| self.stage(policy, host).map(Arc::new), Ok)?;
        // Programs with more features run any policy, so they go in ahead of the one that needs them.
        if self.programs.fit(self.programs.features() | view.features())? {
            self.wiring.renew_programs();
        }
        // New maps must have a policy before a hook that is limiting gets a program that reads them.
        if self.migration.is_some() && !is_published {
            self.publish(&view, on_failure)?;
            self.migration.iter().for_each(|migration| migration.catch_up(&view));
            is_published = true;
        }
        let mut attachments = self.wiring.attach_all(&mut self.programs, policy, on_failure)?;
        if let Some(first) = attachments.first_mut() {
            first.warnings.extend(warnings);
        }
        self.supervise(&mut attachments)?;
        if !is_published {
            self.publish(&view, on_failure)?;
        }
        (self.wiring.attachments, self.view) = (attachments, Some(view.clone()));
        Ok(view)
    }

    /// Switches all packets to a view that has been staged.
    pub fn publish(&mut self, view: &Arc<View>, on_failure: OnFailure) -> Result<()> {
        let outgrown = self.maps.outgrown_quotas.clone();
        let old_quotas = outgrown.as_ref().map_or(&[][..], |table| table);
        let carried = bytemuck::zeroed_vec(old_quotas.len() * SLOTS);
        let carry_quotas =
            || outgrown.as_ref().map_or(0, |old| view.carry_quotas(old, &carried, now()));
        carry_quotas();
        let prepared = match self.observer.as_ref().map_or(Ok(()), |it| it.before_switch(view)) {
            Err(error) if on_failure == OnFailure::Report => {
                error!("{error:#}");
                Ok(())
            }
            prepared => prepared,
        };
        let published = prepared.and_then(|()| {
            view.note_revisions(self.programs.now()?);
            self.buffers.publish(view.compiled())
        });
        if published.is_ok() {
            self.maps.outgrown_quotas = None;
            if let homeless @ 1.. = carry_quotas() {
                warn!(
                    "the table of quotas has no room for {}; raise max_quota_keys",
                    counted(homeless as u64, "key")
                );
            }
        }
        let in_force = if published.is_ok() { Some(view) } else { self.view.as_ref() };
        self.observer.iter().for_each(|observer| observer.after_switch(in_force));
        published
    }

    /// Gives a policy its slots and compiles it. No packet sees it yet.
    pub fn stage(&mut self, policy: &Arc<Policy>, host: Host) -> Result<View> {
        let allotment = self.allocator.allot(policy);
        self.maps.grow_to(allotment.lengths)?;
        self.allocator.open(&allotment, &self.maps.memory);
        let memory = (self.maps.memory.clone(), allotment.slots);
        let view = View::new(policy.clone(), host, memory, &mut self.compiler, moment());
        self.migration.iter().for_each(|migration| migration.catch_up(&view));
        Ok(view)
    }
}

/// Whether the kernel accepts the programs.
pub fn try_loading() -> Result<()> {
    let mut programs =
        Programs::new(Dimensions::new(4, host::cpus()?), &Pinned::default(), Options::default())?;
    programs.xdp()?;
    programs.tc(Direction::Ingress, false).map(drop)
}
