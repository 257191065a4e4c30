//! One thread owns the state and makes every change, one at a time. `docs/operations.md` has the
//! protocol that lets it die at any moment.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError},
    },
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use shaper_common::abi::counters::HostCounter;
use tokio::sync::watch;
use tracing::{error, info, warn};

use super::{
    Start,
    desired_state::{self, DesiredState, Edit, Outcome},
    handle::{Author, Change, Events, RescanFlag, Snapshot, Task},
    journal,
    quota_sync::QuotaSync,
};
use crate::{
    datapath::{Datapath, OnFailure, Options, bpf::pins::Pins, view::View},
    host,
    policy::{
        Policy, Source, diff,
        model::fleet::Fleet,
        syntax::{problems::Problems, values::OnExit},
    },
    report::status::{RuleStatus, waiting_for},
    state::policy_store::{self, PolicyStore},
};

const RETRY_AFTER: Duration = Duration::from_secs(1);

pub(super) struct Daemon {
    pub datapath: Datapath,
    store: PolicyStore,
    file: Option<PathBuf>,
    /// The last change has been undone for want of a confirmation.
    is_rolled_back: bool,
    /// As it was at the start. A saved policy has no password.
    fleet: Option<Fleet>,
    pub quota_sync: Arc<QuotaSync>,
    pub events: Events,
    pub snapshots: watch::Sender<Arc<Snapshot>>,
}

impl Daemon {
    pub fn start(
        Start { run_dir, data_dir, policy, file, diagnose }: Start,
        events: Events,
    ) -> Result<Self> {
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
        let pins = pins.ok();
        let (store, origin) = (PolicyStore::new(run_dir.path()), policy_store::digest(&policy));
        let (restored, now) = (store.restore(Some(&origin))?, host::uptime());
        let is_rolled_back =
            restored.as_ref().is_some_and(|desired| desired.is_rolled_back_at(now));
        let options = Options { diagnose, ..Options::default() };
        let mut datapath = Datapath::open(
            Some(run_dir.path()),
            pins.as_ref(),
            policy.settings.max_flows,
            options,
        )?;
        let (quota_sync, fleet) = (Arc::new(QuotaSync::new(&data_dir)?), policy.fleet.clone());
        let restorer = quota_sync.clone();
        datapath.prepare = Box::new(move |view, before| restorer.restore(view, before));
        if !datapath.wiring.sites().is_empty() {
            let policy =
                if restored.is_some() { "with their live changes" } else { "with a new policy" };
            info!("taking over the limits in force, {policy}");
        }
        let desired =
            restored.map_or_else(|| DesiredState::new(&origin, policy), |desired| desired.at(now));
        let view = put_in_force(&mut datapath, &store, &desired)?;

        let attachments = datapath.wiring.attachments.clone();
        journal::attachments(&events, &[], &attachments);
        for name in waiting_for(&view.policy, &attachments) {
            warn!("no interface matches `{name}` yet; it is limited as soon as it appears");
        }
        journal::lines(
            view.policy
                .rules
                .iter()
                .map(|rule| format!("rule `{}`: {}", rule.name, RuleStatus::from(&**rule))),
        );
        if let subscribers @ 1.. = view.policy.roster.subscribers.len() {
            info!("{subscribers} subscribers, with a bucket each way");
        }
        let pinned = pins.is_some_and(|pins| !pins.are_private);
        let snapshot = Snapshot { view, attachments, desired, started: host::uptime(), pinned };
        Ok(Self {
            datapath,
            store,
            file,
            is_rolled_back,
            fleet,
            quota_sync,
            events,
            snapshots: watch::Sender::new(Arc::new(snapshot)),
        })
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshots.borrow().clone()
    }

    pub fn obey(&mut self, tasks: &Receiver<Task>, rescan: &RescanFlag) -> OnExit {
        let mut not_before = Duration::ZERO;
        loop {
            host::trim_heap();
            let deadline =
                self.snapshot().desired.next_deadline().map(|deadline| deadline.max(not_before));
            // Looking at the clock first keeps a stream of tasks from holding a deadline off.
            let task = match deadline.map(|deadline| deadline.checked_sub(host::uptime())) {
                Some(None) => Err(RecvTimeoutError::Timeout),
                wait => tasks.recv_timeout(wait.flatten().unwrap_or(Duration::MAX)),
            };
            let done = match task {
                Ok(Task::Change(change, reply)) => {
                    let is_apply = matches!(change.edit, Edit::Apply(_) | Edit::ApplyFromAfar(_))
                        && !change.dry_run;
                    let outcome = self.change(*change);
                    self.snapshot()
                        .count(HostCounter::FailedReload, u64::from(is_apply && outcome.is_err()));
                    reply.send(outcome).ok();
                    Ok(())
                }
                Ok(Task::Adjust(adjust)) => {
                    adjust(&self.snapshot().view);
                    Ok(())
                }
                Ok(Task::Rescan) => {
                    rescan.lower();
                    self.rescan().context("cannot follow the interfaces")
                }
                Ok(Task::Reload) => self
                    .reload()
                    .inspect_err(|_| self.snapshot().count(HostCounter::FailedReload, 1))
                    .context("the policy stays as it was"),
                Ok(Task::RefreshCalendar) => self.refresh_calendar(),
                Ok(Task::Stop(choice)) => {
                    return choice.unwrap_or(self.snapshot().view.policy.settings.on_exit);
                }
                Err(_) => self.expire().inspect_err(|_| not_before = host::uptime() + RETRY_AFTER),
            };
            if let Err(error) = done {
                error!("{error:#}");
            }
        }
    }

    fn change(
        &mut self,
        Change { edit, dry_run, confirm_within, author }: Change,
    ) -> Result<Outcome> {
        let before = &self.snapshot().desired;
        let command =
            if let Author::Fleet(remote) = &author { Some(&remote.command) } else { None };
        if command.is_some() && command == before.last_command.as_ref() {
            return Ok(Outcome::of_a_repeat());
        }
        ensure!(
            !(self.is_rolled_back && matches!(edit, Edit::Confirm)),
            "too late: the change was not confirmed in time, and has been undone"
        );
        let (mut desired, outcome) = before.edited(&edit, confirm_within, host::uptime())?;
        desired.last_command = command.cloned().or(desired.last_command);
        if let (Some(running), Some(new)) = (&self.fleet, &desired.policy().fleet)
            && !running.satisfies(new)
        {
            return Err(desired_state::needs_a_restart("[fleet]").into());
        }
        if dry_run {
            return Ok(Outcome { dry_run, confirm_within_seconds: None, ..outcome });
        }
        // Once its own file is applied, a restart with that file counts as unchanged.
        if matches!(&edit, Edit::Apply(source) if self.file.as_ref() == Some(&source.path)) {
            desired.layers.origin = policy_store::digest(&desired.layers.lasting);
        }
        if outcome.changed {
            let view = put_in_force(&mut self.datapath, &self.store, &desired)?;
            journal::changes(&self.events, &outcome.changes, &author);
            self.publish(view, desired);
        } else if desired.layers.origin != before.layers.origin {
            let mut same = before.clone();
            same.layers.origin = desired.layers.origin;
            self.store.prepare(&same)?.commit()?;
            self.publish(self.snapshot().view.clone(), same);
        }
        self.is_rolled_back = false;
        Ok(outcome)
    }

    fn reload(&mut self) -> Result<()> {
        let file = self
            .file
            .as_ref()
            .context("there is no file to read again, since the policy came from flags")?;
        let log = |problems: &Problems| {
            problems.0.iter().take(journal::MOST_LINES).for_each(|it| warn!("{it}"))
        };
        let source = Source::with_its_files(file).inspect_err(log)?;
        let outcome = self.change(Change {
            edit: Edit::Apply(source),
            dry_run: false,
            confirm_within: None,
            author: Author::Signal,
        })?;
        log(&outcome.warnings);
        info!(
            "read the policy again{}",
            if outcome.changed { "" } else { "; nothing has changed" }
        );
        Ok(())
    }

    fn expire(&mut self) -> Result<()> {
        let (before, now) = (self.snapshot(), host::uptime());
        let (desired, is_rollback) =
            (before.desired.at(now), before.desired.is_rolled_back_at(now));
        // A full disk must not keep a bad policy in force. The saved state has these deadlines too.
        let view = self
            .datapath
            .enforce(desired.policy(), OnFailure::Report)
            .context("cannot undo a change")?;
        self.is_rolled_back |= is_rollback;
        let why = if is_rollback { "not confirmed in time" } else { "its time is up" };
        journal::changes(
            &self.events,
            &diff::between(&before.view.policy, &view.policy),
            &Author::Deadline(why),
        );
        self.publish(view, desired);
        self.datapath.settle()
    }

    fn refresh_calendar(&mut self) -> Result<()> {
        let mut desired = self.snapshot().desired.clone();
        if desired.policy().has_quotas() {
            // A policy that the datapath has not seen is compiled afresh.
            desired.layers.effective = Arc::new(Policy::clone(desired.policy()));
            let view = self.datapath.enforce(desired.policy(), OnFailure::Report)?;
            self.publish(view, desired);
        }
        Ok(())
    }

    fn rescan(&mut self) -> Result<()> {
        let desired = self.snapshot().desired.clone();
        self.datapath.wiring.rescan()?;
        let view = self.datapath.enforce(desired.policy(), OnFailure::Report)?;
        self.publish(view, desired);
        self.datapath.settle()
    }

    fn publish(&mut self, view: Arc<View>, desired: DesiredState) {
        let (before, attachments) = (self.snapshot(), self.datapath.wiring.attachments.clone());
        journal::attachments(&self.events, &before.attachments, &attachments);
        self.snapshots.send_replace(Arc::new(Snapshot { view, attachments, desired, ..*before }));
    }
}

/// The order matters: whatever fails or kills us, the kernel and the store each hold a whole
/// policy, and the store holds every change that was acknowledged.
fn put_in_force(
    datapath: &mut Datapath,
    store: &PolicyStore,
    desired: &DesiredState,
) -> Result<Arc<View>> {
    let pending = store.prepare(desired)?;
    let view = datapath.enforce(desired.policy(), OnFailure::Refuse)?;
    if let Err(error) = pending.commit().and_then(|()| datapath.settle()) {
        error!("the change is in force, but tidying up after it failed: {error:#}");
    }
    Ok(view)
}
