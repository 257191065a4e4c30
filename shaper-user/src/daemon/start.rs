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
use shaper_policy::{Policy, syntax::problems::Problems};
use tracing::{error, info, warn};

use super::{
    accounting::Accounting, enforcer::Enforcer, events::Events, handle::Snapshot, journal,
    unrestored::Unrestored,
};
use crate::state::{
    desired::DesiredState,
    policy_store,
    policy_store::{Pending, PolicyStore},
    run_dir::RunDir,
};

pub struct Start {
    pub run_dir: RunDir,
    pub data_dir: PathBuf,
    pub policy: Policy,
    /// Where the policy comes from, unless from flags.
    pub file: Option<PathBuf>,
    pub diagnose: bool,
}

impl Start {
    pub(super) fn enforce(
        self,
        store: &mut PolicyStore,
        events: Events,
        unrestored: &Unrestored,
    ) -> Result<(Enforcer, Accounting)> {
        let Self { run_dir, data_dir, policy, diagnose, .. } = self;
        let (pins, origin) = (find_pins(&run_dir), policy_store::digest(&policy));
        let migrates = pins.as_ref().is_some_and(|pins| pins.first_layout().is_some());
        let options = Options { diagnose, ..Options::default() };
        // First, so that maps of an unknown layout refuse the start before any file is set aside.
        let mut datapath = Datapath::open(
            Some(run_dir.path()),
            pins.as_ref(),
            policy.settings.max_flows,
            options,
        )?;
        let containers = store.containers().map_err(|why| store.set_containers_aside(&why));
        let containers = unrestored.track(Stored::Containers, containers).unwrap_or_default();
        let last =
            LastState::load(store, &origin, &policy).map_err(|why| store.set_policy_aside(&why));
        let LastState { restored, replaced } =
            unrestored.track(Stored::Policy, last).unwrap_or_default();
        let now = clock::uptime();
        let is_rolled_back =
            restored.as_ref().is_some_and(|desired| desired.is_rolled_back_at(now));
        let last_policy = (restored.as_ref().or(replaced.as_ref()))
            .map(|it| it.with_containers(containers.clone()).policy().clone());
        let accounting = Accounting::new(&run_dir, &data_dir, last_policy, unrestored)?;
        datapath.observer = Some(Arc::new(accounting.clone()));
        if !datapath.wiring.sites().is_empty() {
            let policy =
                if restored.is_some() { "with their live changes" } else { "with a new policy" };
            info!("taking over the limits in force, {policy}");
        }
        if let Some(old) = replaced {
            let mut undone = Problems::default();
            old.layers.base.warn_of_undone_subscriber_edits(&policy, &mut undone);
            undone.0.iter().for_each(|problem| warn!("{}", problem.message));
        }
        let desired = match restored {
            Some(desired) => desired.at(now),
            None => DesiredState::new(&origin, policy),
        };
        let desired = desired.with_containers(containers).among(datapath.wiring.topology());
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
        Ok((Enforcer::new(datapath, events, snapshot, is_rolled_back), accounting))
    }
}

/// What the last daemon was asked to enforce. At most one of the two is given.
#[derive(Default)]
struct LastState {
    /// It has grown from the same flags or files as this start has.
    restored: Option<DesiredState>,
    replaced: Option<DesiredState>,
}

impl LastState {
    fn load(store: &PolicyStore, origin: &str, policy: &Policy) -> Result<Self> {
        Ok(match store.load(&policy.files)? {
            Some(saved) if saved.origin == origin => {
                Self { restored: Some(saved.desired?), replaced: None }
            }
            saved => Self { restored: None, replaced: saved.and_then(|it| it.desired.ok()) },
        })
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
