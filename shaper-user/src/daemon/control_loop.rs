//! One thread owns the state and makes every change, one at a time.
//!
//! A change goes in this order, so that a crash never leaves half a policy in the kernel or on
//! disk:
//!
//! 1. Write the new state under a temporary name. On a full disk the change fails here.
//! 2. Attach and pin any missing hooks, and add any missing qdiscs.
//! 3. Allocate counters for new rules, and write the compiled policy into the inactive buffer.
//! 4. Switch buffers with one write, and wait until no packet uses the old one. If the client has
//!    gone by then, switch back.
//! 5. Rename the new state into place, and remove what only the old policy used.
//! 6. Save the last good policy, and answer. If that save fails, the change holds and it is
//!    retried.

use std::{
    os::unix::net::UnixListener,
    path::PathBuf,
    sync::{Arc, mpsc::Receiver},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use shaper_datapath::{OnFailure, host};
use shaper_engine::clock;
use shaper_policy::{
    Source,
    model::{container::Container, fleet::Fleet},
    syntax::{problems::Problems, values::OnExit},
};
use tokio::sync::mpsc::UnboundedSender;
use tracing::{error, info, warn};

use super::{
    author::Author,
    containers::ContainerEdit,
    edit,
    edit::{Edit, PolicyEdit, Reload},
    enforcer::Enforcer,
    handle::{Caller, Change, Handle, RescanFlag, Task},
    journal,
    outcome::{Edited, Outcome},
};
use crate::state::{
    desired::{DesiredState, has_its_device},
    last_good::LastGood,
    lock::Lock,
    policy_store::{Pending, PolicyStore},
};

const LOOK_FOR_FILES_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Daemon<'a> {
    pub enforcer: Enforcer,
    pub store: PolicyStore,
    /// `None` if the policy comes from flags.
    pub last_good: Option<LastGood>,
    pub handle: Handle,
    pub lock: &'a mut Lock,
    /// Hands the server a socket in place of one that has vanished.
    pub sockets: UnboundedSender<UnixListener>,
    /// Where the policy comes from, unless from flags.
    pub file: Option<PathBuf>,
    /// As it was at the start. A saved policy has no password.
    pub fleet: Option<Fleet>,
}

impl Daemon<'_> {
    pub fn run_until_stopped(&mut self, tasks: &Receiver<Task>, rescan: &RescanFlag) -> OnExit {
        let (mut looked_at, mut is_failing) = (Instant::now(), false);
        let mut has_worked = false;
        self.save_last_good();
        host::trim_heap();
        loop {
            if looked_at.elapsed() >= LOOK_FOR_FILES_EVERY {
                // Only when idle: otherwise each change of a series would fault the same pages in
                // again.
                if std::mem::take(&mut has_worked) {
                    host::trim_heap();
                }
                let rescanned = if self.enforcer.needs_rescan() { self.rescan() } else { Ok(()) };
                let supervised = self.enforcer.supervise_bypasses();
                let scheduled = self.enforcer.follow_schedules();
                self.save_last_good();
                let restored = self.restore_files().and(rescanned).and(supervised).and(scheduled);
                if !is_failing && let Err(error) = &restored {
                    error!("{error:#}");
                }
                (looked_at, is_failing) = (Instant::now(), restored.is_err());
            }
            // Meet deadlines first, so that a stream of tasks cannot hold one off.
            let wait = self.enforcer.meet_deadlines().unwrap_or(Duration::MAX);
            let wait = wait.min(LOOK_FOR_FILES_EVERY.saturating_sub(looked_at.elapsed()));
            let Ok(task) = tasks.recv_timeout(wait) else { continue };
            let done = match task {
                Task::Change(change, reply) => {
                    reply.send(self.answer(*change)).ok();
                    Ok(())
                }
                Task::Adjust(adjust) => {
                    adjust(&self.enforcer.snapshot().view);
                    Ok(())
                }
                Task::Rescan => {
                    rescan.lower();
                    self.rescan()
                }
                Task::Reassert(done) => {
                    let reasserted = self.enforcer.reassert();
                    done.send(()).ok();
                    reasserted.context("cannot follow the cgroups")
                }
                Task::Reload => {
                    let reloaded = self.reload();
                    self.handle.note_reload(reloaded.as_ref().err());
                    reloaded.context("the policy stays as it was")
                }
                Task::RefreshCalendar => self.enforcer.refresh_calendar(),
                Task::Stop(choice) => {
                    self.restore_files().unwrap_or_else(|error| error!("{error:#}"));
                    return choice.unwrap_or(self.enforcer.snapshot().view.policy.settings.on_exit);
                }
            };
            done.unwrap_or_else(|error| error!("{error:#}"));
            has_worked = true;
        }
    }

    fn rescan(&mut self) -> Result<()> {
        let Self { enforcer, store, .. } = self;
        if enforcer.rescan().context("cannot follow the interfaces")? {
            let snapshot = enforcer.snapshot();
            enforcer.meeting_deadlines(|| store.save_containers(&snapshot.desired.containers))?;
        }
        Ok(())
    }

    /// Makes sure that the container's device is known. The runtime's request can arrive before the
    /// kernel's event about it.
    fn find_device(&mut self, container: &Container) -> Result<()> {
        let is_known =
            |it: &Self| has_its_device(container, it.enforcer.datapath.wiring.topology());
        if !is_known(self) {
            self.rescan()?;
        }
        let Container { device, index, .. } = container;
        let why = format!("the daemon's network namespace has no {device} with the index {index}");
        if is_known(self) { Ok(()) } else { Err(Problems::of(why).into()) }
    }

    fn answer(&mut self, mut change: Change) -> Result<Outcome> {
        if let Edit::Policy(PolicyEdit::Apply(source, reload)) = &mut change.edit {
            reload.is_own_file = self.file.as_ref() == Some(&source.path);
        }
        if let Edit::Containers(ContainerEdit::Add(container)) = &change.edit {
            self.find_device(container)?;
        }
        let outcome = self.change(&change);
        let is_apply = matches!(
            change.edit,
            Edit::Policy(PolicyEdit::Apply(..) | PolicyEdit::ApplyFromFleet(..))
        );
        if is_apply && !change.dry_run {
            self.handle.note_reload(outcome.as_ref().err());
        }
        outcome
    }

    /// A failure refuses no change. It is reported, and tried again each second.
    fn save_last_good(&mut self) {
        let Self { enforcer, last_good: Some(last_good), handle, .. } = self else { return };
        let snapshot = enforcer.snapshot();
        let saved = enforcer.meeting_deadlines(|| last_good.save(&snapshot.desired));
        let error = saved.err().map(|error| format!("{error:#}"));
        let before = handle.policy_save_error.send_replace(error.clone());
        journal::save(&before, &error, "the policy is saved again");
    }

    fn change(&mut self, change: &Change) -> Result<Outcome> {
        loop {
            if let Some(outcome) = self.try_change(change)? {
                self.save_last_good();
                return Ok(outcome);
            }
        }
    }

    /// Gives `None` if a deadline has come in between, so that the change has to be worked out again.
    ///
    /// The order matters: whatever fails or kills us, the kernel and the store each hold a whole
    /// policy, and the store holds every change that was acknowledged.
    fn try_change(&mut self, change: &Change) -> Result<Option<Outcome>> {
        let Self { enforcer, store, fleet, .. } = self;
        enforcer.meet_deadlines();
        let before = enforcer.snapshot();
        if change.command().is_some_and(|id| Some(id) == before.desired.last_command.as_ref()) {
            return Ok(Some(Outcome::of_a_repeat()));
        }
        change.require_rights(&before.view.policy)?;
        ensure!(
            !(enforcer.is_rolled_back && matches!(change.edit, Edit::Policy(PolicyEdit::Confirm))),
            "too late: the change was not confirmed in time, and has been undone; make it again"
        );
        let planned = enforcer.meeting_deadlines(|| {
            let now = clock::uptime();
            let edited = plan(change, &before.desired, fleet.as_ref(), now)?;
            let outcome = Outcome::of(&edited, change.dry_run, now);
            let (old, new) = (&before.desired.layers, &edited.desired.layers);
            let is_new = outcome.changed || new.origin != old.origin || new.live != old.live;
            let pending = (is_new && !change.dry_run).then(|| store.prepare(&edited.desired));
            anyhow::Ok((
                edited.desired,
                outcome,
                pending.transpose().context("nothing has changed")?,
            ))
        });
        if !Arc::ptr_eq(&before, &enforcer.snapshot()) {
            return Ok(None);
        }
        let (desired, outcome, pending) = planned?;
        // A container that comes or goes must not make a late `confirm` look timely.
        let is_rolled_back = enforcer.is_rolled_back && matches!(change.edit, Edit::Containers(_));
        if let Some(pending) = pending {
            let ensure_waiting = || {
                let waiting = change.caller.iter().try_for_each(Caller::ensure_waiting);
                waiting.inspect_err(|why| warn!("dropped a change: {why}"))
            };
            ensure_waiting()?;
            let view = enforcer.datapath.enforce(desired.policy(), OnFailure::Refuse)?;
            // Again, since that step can be slow, and this is the last moment to go back.
            if let Err(error) = ensure_waiting().and_then(|()| ensure_limited(change, enforcer)) {
                return enforcer.reassert().and(Err(error));
            }
            if outcome.changed {
                enforcer.note_changes(&outcome.changes, &change.author);
            }
            enforcer.is_rolled_back = is_rolled_back;
            enforcer.publish(view, desired);
            let committed = enforcer.meeting_deadlines(|| pending.commit());
            if let Err(error) = committed.and_then(|()| enforcer.datapath.settle()) {
                error!("the change is in force, but tidying up after it failed: {error:#}");
            }
        } else if !change.dry_run {
            enforcer.is_rolled_back = is_rolled_back;
        }
        Ok(Some(outcome))
    }

    fn reload(&mut self) -> Result<()> {
        let file = self
            .file
            .as_ref()
            .context("there is no file to read again, since the policy came from flags: use `shaper set` or `shaper apply`")?;
        let source = self.enforcer.meeting_deadlines(|| Source::with_its_files(file));
        let outcome = self.change(&Change {
            edit: PolicyEdit::Apply(
                source.inspect_err(journal::problems)?,
                Reload { is_own_file: true, ..Reload::default() },
            )
            .into(),
            dry_run: false,
            confirm_within: None,
            author: Author::Signal,
            caller: None,
        })?;
        journal::problems(&outcome.warnings);
        info!(
            "read the policy again{}",
            if outcome.changed { "" } else { "; nothing has changed" }
        );
        Ok(())
    }

    /// Puts back what has vanished from the run directory. The socket comes last, so that a client
    /// that gets through finds the rest in place.
    fn restore_files(&mut self) -> Result<()> {
        let Self { enforcer, store, lock, sockets, .. } = self;
        let failure = "cannot restore what has vanished from the run directory";
        let lock_was_gone = enforcer.meeting_deadlines(|| lock.restore()).context(failure)?;
        // A failure here must not leave the daemon with no socket.
        let pins_were_gone = enforcer.datapath.restore_files();
        let snapshot = enforcer.snapshot();
        let others_were_gone = enforcer.meeting_deadlines(|| {
            let (has_state, has_socket) = (store.is_complete(), lock.has_socket());
            let saved = if has_state {
                Ok(())
            } else {
                store.prepare(&snapshot.desired).and_then(Pending::commit)
            };
            if !has_socket {
                sockets.send(lock.listen()?).ok();
            }
            saved.map(|()| !has_state || !has_socket)
        });
        if lock_was_gone | others_were_gone.context(failure)? {
            warn!("files had vanished from the run directory, and are restored");
        }
        if pins_were_gone.context(failure)? {
            warn!("pins or records had vanished from the run directory, and are restored");
        }
        Ok(())
    }
}

/// A device that had failed before is no reason to refuse a change, but a new container needs its own.
fn ensure_limited(change: &Change, enforcer: &Enforcer) -> Result<()> {
    let Edit::Containers(ContainerEdit::Add(container)) = &change.edit else { return Ok(()) };
    let mut attachments = enforcer.datapath.wiring.attachments.iter();
    match attachments.find(|it| it.index == container.index).and_then(|it| it.error.as_ref()) {
        Some(error) => bail!("{error}"),
        None => Ok(()),
    }
}

/// What `change` would make of `before`, in a daemon that was started with this `fleet`.
fn plan(
    change: &Change,
    before: &DesiredState,
    fleet: Option<&Fleet>,
    now: Duration,
) -> Result<Edited, Problems> {
    let mut edited = match &change.edit {
        Edit::Policy(edit) => edit.applied_to(before, change.confirm_within, now)?,
        Edit::Containers(edit) => edit.applied_to(before)?,
    };
    let desired = &mut edited.desired;
    if let (Some(running), Some(new)) = (fleet, &desired.policy().fleet)
        && !running.satisfies(new)
    {
        return Err(edit::needs_a_restart("[fleet]"));
    }
    desired.last_command = change.command().cloned().or(desired.last_command.take());
    Ok(edited)
}
