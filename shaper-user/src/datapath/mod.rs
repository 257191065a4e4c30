//! Puts a policy in force in the kernel. All use of aya, netlink and `unsafe` is below here.

pub mod attach;
pub mod bpf;
pub mod memory;
#[cfg(test)]
mod tests;
pub mod view;

use std::{path::Path, sync::Arc};

use anyhow::Result;

use self::{
    attach::wiring::Wiring,
    bpf::{
        maps::Maps, notices::Notices, pins::Pins, policy_buffers::PolicyBuffers, programs::Programs,
    },
    memory::{counter_allocator::CounterAllocator, interface_ids},
    view::{View, moment},
};
pub use self::{
    attach::wiring::{Attachment, OnFailure},
    bpf::programs::{Diagnostics, Options, watch_readable},
};
use crate::{
    host,
    policy::{
        Policy,
        compile::{Compiler, Dimensions},
    },
};

type Preparation = dyn Fn(&View, Option<&View>) -> Result<()> + Send;

pub struct Datapath {
    programs: Programs,
    maps: Maps,
    buffers: PolicyBuffers,
    pub wiring: Wiring,
    /// Runs on each new view, with the one before it, ahead of any packet.
    pub prepare: Box<Preparation>,
    allocator: CounterAllocator,
    compiler: Compiler,
    dimensions: Dimensions,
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
        let mut programs = Programs::new(dimensions, pins, options)?;
        let maps = Maps::new(&mut programs, dimensions, pins)?;
        let buffers = PolicyBuffers::open(&mut programs, pins)?;
        // Our programs go in while the last daemon's policy is still in force.
        programs.staged = buffers.header_in_force()?.is_some_and(|header| header.is_staged != 0);
        Ok(Self {
            buffers,
            wiring: Wiring::open(run_dir, pins)?,
            prepare: Box::new(|_, _| Ok(())),
            allocator: CounterAllocator::read(&maps.memory, dimensions),
            compiler: Compiler::new(dimensions, maps.secret),
            view: None,
            programs,
            maps,
            dimensions,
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
            let is_whole = self.wiring.roll_back(&before, self.view.is_some())?;
            // Brings back an XDP program that had to make room for the other kind.
            if let Some(view) = self.view.clone().filter(|_| !is_whole) {
                self.try_enforce(&view.policy, OnFailure::Report)?;
            }
        }
        outcome
    }

    /// Takes away the hooks and counters that the policy in force does not use.
    pub fn settle(&mut self) -> Result<()> {
        self.wiring.settle()?;
        if let Some(view) = &self.view {
            self.allocator.keep_only(&view.policy, &self.maps.memory);
            interface_ids::keep_only(&mut self.programs, &view.interfaces)?;
        }
        self.maps.drop_outgrown()
    }

    /// Puts back the pins and records that have vanished from the run directory. Tells whether any had.
    pub fn restore_files(&mut self) -> Result<bool> {
        self.wiring.restore_files()
    }

    fn try_enforce(&mut self, policy: &Arc<Policy>, on_failure: OnFailure) -> Result<Arc<View>> {
        let interfaces = self.wiring.interfaces(policy);
        let current = self.view.clone().filter(|view| view.interfaces == interfaces);
        if current.is_none() {
            interface_ids::introduce(&mut self.programs, &interfaces)?;
        }
        self.choose_programs(policy);
        let attachments = self.wiring.attach_all(&mut self.programs, policy, on_failure)?;
        let view = match current.filter(|view| Arc::ptr_eq(&view.policy, policy)) {
            Some(view) => view,
            None => self.publish(policy, interfaces, on_failure)?,
        };
        (self.wiring.attachments, self.view) = (attachments, Some(view.clone()));
        Ok(view)
    }

    /// Programs with stages run any policy, so they go in ahead of the first that needs them, and stay.
    fn choose_programs(&mut self, policy: &Policy) {
        if !self.programs.staged && policy.is_staged() {
            self.programs.staged = true;
            self.wiring.renew_programs();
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
        self.buffers.publish(view.image())?;
        Ok(Arc::new(view))
    }

    /// What is pinned, as seen under a policy, which is not put in force.
    pub fn inspect(&mut self, policy: &Arc<Policy>) -> Result<View> {
        self.stage(policy, Vec::new())
    }

    fn stage(&mut self, policy: &Arc<Policy>, interfaces: Vec<(u32, String)>) -> Result<View> {
        if policy.action_configs().any(|it| it.extras.quota.is_some() && !it.scope.parts.is_empty())
        {
            self.maps.ensure_shelves(policy.settings.quota_order())?;
        }
        interfaces.iter().for_each(|(_, name)| self.maps.memory.names.learn(name));
        let allotment = self.allocator.allot(policy);
        self.maps.grow_to(allotment.end)?;
        self.allocator.open_accounts(&allotment, &self.maps.memory);
        let image = self.compiler.compile(policy, &interfaces, &allotment.accounts, moment());
        let (policy, memory, pool_accounts) =
            (policy.clone(), self.maps.memory.clone(), allotment.of_pools(policy));
        Ok(View { policy, interfaces, dimensions: self.dimensions, memory, image, pool_accounts })
    }
}

/// Whether the kernel accepts the programs.
pub fn try_loading() -> Result<()> {
    let mut programs = Programs::new(Dimensions::new(4, host::cpus()?), None, Options::default())?;
    programs.xdp()?;
    programs.tc(false, false).map(drop)
}
