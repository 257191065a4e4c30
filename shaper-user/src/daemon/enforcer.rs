//! Keeps the kernel at the desired state as time passes and devices come and go.

use std::{
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use shaper_datapath::{Datapath, OnFailure};
use shaper_engine::{clock, view::View};
use shaper_policy::diff;
use tokio::sync::watch;
use tracing::error;

use super::{
    author::Author, change_log::ChangeLog, containers, events::Events, handle::Snapshot, journal,
    quota_sync::calendar,
};
use crate::state::desired::DesiredState;

const RETRY_AFTER: Duration = Duration::from_secs(1);

pub(super) struct Enforcer {
    pub datapath: Datapath,
    pub events: Events,
    pub change_log: Arc<ChangeLog>,
    pub snapshots: watch::Sender<Arc<Snapshot>>,
    /// The last change has been undone for want of a confirmation.
    pub is_rolled_back: bool,
    /// A deadline that could not be met is not tried again before this.
    retry_at: Duration,
}

impl Enforcer {
    pub fn new(
        datapath: Datapath,
        (events, change_log): (Events, Arc<ChangeLog>),
        first: Snapshot,
        is_rolled_back: bool,
    ) -> Self {
        let snapshots = watch::Sender::new(Arc::new(first));
        Self { datapath, events, change_log, snapshots, is_rolled_back, retry_at: Duration::ZERO }
    }

    pub fn note_changes(&self, changes: &[String], author: &Author) {
        journal::changes(&self.events, &self.change_log, changes, author);
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshots.borrow().clone()
    }

    /// Undoes what has run out, and tells how long it is until the next deadline.
    pub fn meet_deadlines(&mut self) -> Option<Duration> {
        loop {
            let deadline = self.snapshot().desired.next_deadline()?.max(self.retry_at);
            if let Some(left) = deadline.checked_sub(clock::uptime()) {
                return Some(left);
            }
            if let Err(error) = self.expire() {
                error!("{error:#}");
                self.retry_at = clock::uptime() + RETRY_AFTER;
            }
        }
    }

    /// For work that may take long or wait for a disk: it runs on another thread, while this one
    /// meets the deadlines. So the snapshot may have changed afterwards.
    pub fn meeting_deadlines<T: Send>(&mut self, work: impl FnOnce() -> T + Send) -> T {
        if self.meet_deadlines().is_none() {
            return work();
        }
        thread::scope(|scope| {
            let (running, ended) = mpsc::channel::<()>();
            let worker = scope.spawn(move || {
                let _running = running;
                work()
            });
            while let Some(left) = self.meet_deadlines()
                && ended.recv_timeout(left) == Err(mpsc::RecvTimeoutError::Timeout)
            {}
            worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    fn expire(&mut self) -> Result<()> {
        let (before, now) = (self.snapshot(), clock::uptime());
        let (desired, is_rollback) =
            (before.desired.at(now), before.desired.is_rolled_back_at(now));
        // A full disk must not keep a bad policy in force. The saved state has these deadlines too.
        let view = self
            .datapath
            .enforce(desired.policy(), OnFailure::Report)
            .context("cannot undo a change")?;
        self.is_rolled_back |= is_rollback;
        let why = if is_rollback { "not confirmed in time" } else { "its time is up" };
        let sentences = diff::between(&before.view.policy, &view.policy);
        self.note_changes(&sentences, &Author::Daemon(why));
        self.publish(view, desired);
        self.datapath.settle()
    }

    pub fn refresh_calendar(&mut self) -> Result<()> {
        let before = self.snapshot();
        if calendar::is_stale(&before.view, clock::moment()) {
            let desired = before.desired.renewed();
            let view = self.datapath.enforce(desired.policy(), OnFailure::Report)?;
            self.publish(view, desired);
        }
        Ok(())
    }

    /// Puts the rates of the hour in force.
    pub fn follow_schedules(&mut self) -> Result<()> {
        let before = self.snapshot();
        let Some(desired) = before.desired.rescheduled() else { return Ok(()) };
        self.assert(desired).context("cannot follow a schedule")?;
        let sentences = diff::between(&before.view.policy, &self.snapshot().view.policy);
        if !sentences.is_empty() {
            self.note_changes(&sentences, &Author::Daemon("by its schedule"));
        }
        Ok(())
    }

    /// Keeps each bypass going, or tells why it has stopped.
    pub fn supervise_bypasses(&mut self) -> Result<()> {
        let before = self.snapshot();
        if before.view.policy.has_bypass() {
            self.datapath.supervise_bypasses()?;
            if self.datapath.wiring.attachments != before.attachments {
                self.publish(before.view.clone(), before.desired.clone());
            }
        }
        Ok(())
    }

    /// Whether something calls for a [`Self::rescan`] of which no event will tell.
    pub fn needs_rescan(&mut self) -> bool {
        self.datapath.wiring.neighbours_need_a_look()
            || self.with_failed_containers_policed().is_some()
    }

    /// Tells whether the containers have changed, as when one has gone with its device.
    pub fn rescan(&mut self) -> Result<bool> {
        self.datapath.wiring.rescan()?;
        let before = self.snapshot();
        let desired = before.desired.among(self.datapath.wiring.topology());
        let gone = containers::effects(&before.desired.containers, &desired.containers);
        self.assert(desired)?;
        if !gone.is_empty() {
            let sentences = Vec::from_iter(gone.iter().map(ToString::to_string));
            self.note_changes(&sentences, &Author::Daemon("its device has gone"));
        }
        if let Some(desired) = self.with_failed_containers_policed() {
            self.assert(desired)?;
        }
        Ok(!Arc::ptr_eq(&before.desired.containers, &self.snapshot().desired.containers))
    }

    fn with_failed_containers_policed(&self) -> Option<DesiredState> {
        let Snapshot { desired, attachments, .. } = &*self.snapshot();
        let policed = containers::with_failed_ones_policed(&desired.containers, attachments)?;
        Some(desired.with_containers(Arc::new(policed)))
    }

    /// Puts the kernel back to the state that was last published.
    pub fn reassert(&mut self) -> Result<()> {
        self.assert(self.snapshot().desired.clone())
    }

    fn assert(&mut self, desired: DesiredState) -> Result<()> {
        let view = self.datapath.enforce(desired.policy(), OnFailure::Report)?;
        self.publish(view, desired);
        self.datapath.settle()
    }

    pub fn publish(&mut self, view: Arc<View>, desired: DesiredState) {
        let (before, attachments) = (self.snapshot(), self.datapath.wiring.attachments.clone());
        journal::attachments(&self.events, &before.attachments, &attachments);
        self.snapshots.send_replace(Arc::new(Snapshot { view, attachments, desired, ..*before }));
    }
}
