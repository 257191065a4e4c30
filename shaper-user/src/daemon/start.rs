//! Puts the first policy in force, or takes over from the last daemon.

use std::{path::PathBuf, sync::Arc};

use anyhow::Result;
use shaper_datapath::{Datapath, OnFailure, Options, bpf::pins::Pins};
use shaper_engine::{
    clock,
    report::{
        attachment::Attachment,
        containers::ContainerStatus,
        status::{RuleStatus, Stored, waiting_for},
    },
};
use shaper_policy::{Policy, model::fleet::Fleet};
use tracing::{error, info, warn};

use super::{
    accounting::Accounting, change_log::ChangeLog, enforcer::Enforcer, events::Events,
    first_policy::FirstPolicy, handle::Snapshot, journal, unrestored::Unrestored,
};
use crate::state::{
    last_good::LastGood,
    policy_store::{Pending, PolicyStore},
    run_dir::RunDir,
};

pub struct Start {
    pub run_dir: RunDir,
    pub data_dir: PathBuf,
    /// Where the policy comes from, unless from flags.
    pub file: Option<PathBuf>,
    /// Files that are refused, or that have shrunk, give way to the last good policy.
    pub or_last_good: bool,
    /// With its password, which a saved policy lacks.
    pub fleet: Option<Fleet>,
    pub diagnose: bool,
}

impl Start {
    pub(super) fn enforce(
        &self,
        FirstPolicy { desired, is_restored, last, unread, .. }: FirstPolicy,
        (store, last_good): (&mut PolicyStore, Option<&LastGood>),
        events: Events,
        unrestored: &Unrestored,
    ) -> Result<(Enforcer, Accounting)> {
        let (Self { run_dir, data_dir, .. }, diagnose) = (self, self.diagnose);
        if desired.policy().fleet.is_some() && self.fleet.is_none() {
            error!(
                "[fleet] cannot be read, so this node stays out of its fleet until it is restarted"
            );
        }
        let pins = find_pins(run_dir);
        let migrates = pins.as_ref().is_some_and(|pins| pins.first_layout().is_some());
        let options = Options { diagnose, ..Options::default() };
        // First, so that maps of an unknown layout refuse the start before any file is set aside.
        let mut datapath = Datapath::open(
            Some(run_dir.path()),
            pins.as_ref(),
            desired.policy().settings.max_flows,
            options,
        )?;
        let containers = store.containers().map_err(|why| store.set_containers_aside(&why));
        let containers = unrestored.track(Stored::Containers, containers).unwrap_or_default();
        let [policy, copy] = unread;
        unrestored.note(Stored::Policy, policy.map(|why| store.set_policy_aside(&why)).as_ref());
        unrestored.note(
            Stored::LastGood,
            copy.zip(last_good).map(|(why, it)| it.set_aside(&why)).as_ref(),
        );
        let now = clock::uptime();
        let is_rolled_back = desired.is_rolled_back_at(now);
        let last_policy = last.map(|it| it.with_containers(containers.clone()).policy().clone());
        let accounting = Accounting::new(run_dir, data_dir, last_policy, unrestored)?;
        datapath.observer = Some(Arc::new(accounting.clone()));
        if !datapath.wiring.sites().is_empty() {
            let policy = if is_restored { "with their live changes" } else { "with a new policy" };
            info!("taking over the limits in force, {policy}");
        }
        let desired = desired.at(now).with_containers(containers).among(datapath.wiring.topology());
        // A full disk must not leave the host with no limits. The daemon tries again every second.
        let pending = store.prepare(&desired);
        let view = datapath.enforce(desired.policy(), OnFailure::Refuse)?;
        if let Err(error) = pending.and_then(Pending::commit).and(datapath.settle()) {
            error!("the policy is in force, but tidying up after it failed: {error:#}");
        }
        if migrates {
            accounting.history.start_from_here();
        }

        let attachments = datapath.wiring.attachments.clone();
        announce(&events, &view.policy, &attachments);
        for container in ContainerStatus::all(&desired.containers, &view.policy, &attachments) {
            container
                .warnings
                .iter()
                .for_each(|it| warn!("container `{}`: {it}", container.name()));
        }
        let pinned = pins.is_some_and(|pins| !pins.are_private);
        let snapshot = Snapshot { view, attachments, desired, started: clock::uptime(), pinned };
        let logs = (events, Arc::new(ChangeLog::new(data_dir)));
        Ok((Enforcer::new(datapath, logs, snapshot, is_rolled_back), accounting))
    }
}

fn find_pins(run_dir: &RunDir) -> Option<Pins> {
    let pins = Pins::find_or_mount(run_dir.path());
    match &pins {
        Ok(pins) if pins.are_private => warn!(
            "the limits will not outlive this process, which has mounts of its own; \
             use `shaper --netns NAME run` in place of `ip netns exec`"
        ),
        Ok(_) => {}
        Err(error) => warn!(
            "the limits will not outlive this process: {error:#}; run `shaper prepare` as root first"
        ),
    }
    pins.ok()
}

fn announce(events: &Events, policy: &Policy, attachments: &[Attachment]) {
    journal::attachments(events, &[], attachments);
    for name in waiting_for(policy, attachments) {
        warn!("no interface matches `{name}` yet; it is limited as soon as it appears");
    }
    let rules = policy.rules.iter();
    journal::lines(
        rules.map(|rule| format!("rule `{}`: {}", rule.name, RuleStatus::from(&**rule))),
    );
    if let subscribers @ 1.. = policy.roster.count() {
        info!("{subscribers} subscribers, with a bucket each way");
    }
}
