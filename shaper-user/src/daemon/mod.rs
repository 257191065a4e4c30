//! One thread owns the state and makes every change, one at a time. `docs/operations.md` has the
//! protocol that lets it die at any moment.

pub mod database;
pub mod handle;
pub mod intent;
mod journal;
mod load;
pub mod overrides;
pub mod run_dir;
mod store;
mod surroundings;
mod vault;
mod watcher;

use std::{
    os::unix::net::UnixListener,
    path::{Path, PathBuf},
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use shaper_common::account::Remark;
use tokio::sync::watch;
use tracing::{error, info, warn};

use self::{
    handle::{Author, Change, EventReceiver, Events, Handle, Order, RescanFlag, Snapshot},
    intent::{Edit, Intent, Outcome},
    run_dir::RunDir,
    store::Store,
    vault::Vault,
};
use crate::{
    datapath::{self, Datapath, OnFailure, Options, host, pins::Pins, view::View},
    policy::{Policy, Source, changes, fleet::Fleet, problems::Problems, values::OnExit},
    report::status::{RuleStatus, waiting_for},
    text::Printable,
};

const RETRY_AFTER: Duration = Duration::from_secs(1);

pub struct Start {
    pub run_dir: RunDir,
    pub data_dir: PathBuf,
    pub policy: Policy,
    /// Where the policy comes from, unless from flags.
    pub file: Option<PathBuf>,
    pub diagnose: bool,
}

struct Daemon {
    datapath: Datapath,
    store: Store,
    file: Option<PathBuf>,
    origin: String,
    /// As it was at the start. A saved policy has no password.
    fleet: Option<Fleet>,
    vault: Arc<Vault>,
    events: Events,
    snapshots: watch::Sender<Arc<Snapshot>>,
}

/// Runs until it is told to stop. `serve` starts the daemon's clients, and gets every event from the
/// very first. What it gives is dropped after the last change.
pub fn run<T>(
    start: Start,
    serve: impl FnOnce(UnixListener, Handle, EventReceiver) -> Result<T>,
) -> Result<()> {
    host::check_kernel()?;
    host::check_capabilities()?;
    let run_dir = start.run_dir.clone();
    let lock = run_dir.lock()?;

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(4)
        .build()?;
    let tasks = runtime.handle().clone();
    thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
    let (sender, orders) = mpsc::channel();
    let rescan = RescanFlag::default();
    let within_runtime = tasks.enter();
    surroundings::watch(&sender, rescan.clone())?;
    drop(within_runtime);

    let inherits =
        Store::new(run_dir.path()).exists() || !datapath::leftovers(run_dir.path())?.is_empty();
    let events = Events::new();
    let all_events = events.subscribe();
    let started = Daemon::start(start, events).and_then(|mut daemon| {
        let _within_runtime = tasks.enter();
        daemon.datapath.take_diagnostics().map(surroundings::forward).transpose()?;
        let handle = Handle {
            orders: sender,
            snapshots: daemon.snapshots.subscribe(),
            events: daemon.events.clone(),
            fleet: watch::Sender::new(None),
        };
        tokio::spawn(watcher::watch(handle.clone(), daemon.datapath.notices()?));
        tokio::spawn(load::report(handle.clone()));
        tokio::spawn(surroundings::follow_calendar(handle.clone()));
        let (vault, saver) = (daemon.vault.clone(), handle.clone());
        thread::spawn(move || vault.keep_saving(&saver));
        Ok((serve(lock.listen()?, handle, all_events)?, daemon))
    });
    let (clients, mut daemon) = match started {
        Err(error) if inherits => return Err(error.context("the earlier limits stay in force")),
        Err(error) => return remove(&run_dir).and(Err(error)),
        Ok(started) => started,
    };
    info!("ready");
    sd_notify::notify(&[NotifyState::Ready]).ok();

    let on_exit = daemon.obey(&orders, &rescan);
    sd_notify::notify(&[NotifyState::Stopping]).ok();
    drop(clients);
    if on_exit == OnExit::Keep && daemon.snapshot().pinned {
        info!("stopped; the limits stay in force until `shaper detach`");
        return daemon.vault.save(&daemon.snapshot().view);
    }
    daemon.datapath.detach_all()?;
    let saved = daemon.vault.save(&daemon.snapshot().view);
    drop(daemon);
    remove(&run_dir)?;
    info!("stopped; the limits are lifted");
    saved
}

/// Saves what quotas have counted with no daemon there. The caller holds the run directory's lock.
pub fn save_quotas(run_dir: &RunDir, data_dir: &Path) -> Result<()> {
    let (Some(pins), Some(intent)) =
        (Pins::find(run_dir.path()), Store::new(run_dir.path()).restore(None)?)
    else {
        return Ok(());
    };
    let policy = intent.policy();
    if !has_quotas(policy) {
        return Ok(());
    }
    let view = Datapath::open(
        Some(run_dir.path()),
        Some(&pins),
        policy.settings.max_flows,
        Options::default(),
    )?
    .inspect(policy)?;
    let vault = Vault::new(data_dir)?;
    vault.restore(&view, None)?;
    vault.save(&view)
}

fn has_quotas(policy: &Policy) -> bool {
    policy.treatments().any(|treatment| treatment.extras.quota.is_some())
}

/// Lifts the limits and forgets the policy. The caller holds the run directory's lock.
pub fn remove(run_dir: &RunDir) -> Result<()> {
    // In this order, a crash in between leaves limits with no stale policy to come back.
    Store::new(run_dir.path()).remove()?;
    datapath::remove(run_dir.path())
}

impl Daemon {
    fn start(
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
        let (store, origin) = (Store::new(run_dir.path()), store::digest(&policy));
        let restored = store.restore(Some(&origin))?.map(|intent| intent.at(host::uptime()));
        let options = Options { diagnose, ..Options::default() };
        let mut datapath = Datapath::open(
            Some(run_dir.path()),
            pins.as_ref(),
            policy.settings.max_flows,
            options,
        )?;
        let (vault, fleet) = (Arc::new(Vault::new(&data_dir)?), policy.fleet.clone());
        let restorer = vault.clone();
        datapath.prepare = Box::new(move |view, before| restorer.restore(view, before));
        if datapath.is_attached() {
            let policy =
                if restored.is_some() { "with their live changes" } else { "with a new policy" };
            info!("taking over the limits in force, {policy}");
        }
        let intent = restored.unwrap_or_else(|| Intent::new(policy));
        let view = put_in_force(&mut datapath, &store, &intent, &origin)?;

        let attachments = datapath.attachments.clone();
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
        let snapshot = Snapshot { view, attachments, intent, started: host::uptime(), pinned };
        Ok(Self {
            datapath,
            store,
            file,
            origin,
            fleet,
            vault,
            events,
            snapshots: watch::Sender::new(Arc::new(snapshot)),
        })
    }

    fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshots.borrow().clone()
    }

    fn obey(&mut self, orders: &Receiver<Order>, rescan: &RescanFlag) -> OnExit {
        let mut not_before = Duration::ZERO;
        loop {
            host::trim_heap();
            let deadline =
                self.snapshot().intent.next_deadline().map(|deadline| deadline.max(not_before));
            // Looking at the clock first keeps a stream of orders from holding a deadline off.
            let order = match deadline.map(|deadline| deadline.checked_sub(host::uptime())) {
                Some(None) => Err(RecvTimeoutError::Timeout),
                wait => orders.recv_timeout(wait.flatten().unwrap_or(Duration::MAX)),
            };
            let done = match order {
                Ok(Order::Change(change, reply)) => {
                    let is_apply = matches!(change.edit, Edit::Apply(_) | Edit::ApplyFromAfar(_))
                        && !change.dry_run;
                    let outcome = self.change(*change);
                    self.snapshot()
                        .count(Remark::FailedReload, u64::from(is_apply && outcome.is_err()));
                    reply.send(outcome).ok();
                    Ok(())
                }
                Ok(Order::Rescan) => {
                    rescan.lower();
                    self.rescan().context("cannot follow the interfaces")
                }
                Ok(Order::Reload) => self
                    .reload()
                    .inspect_err(|_| self.snapshot().count(Remark::FailedReload, 1))
                    .context("the policy stays as it was"),
                Ok(Order::RefreshCalendar) => self.refresh_calendar(),
                Ok(Order::Stop(choice)) => {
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
        let before = &self.snapshot().intent;
        let command =
            if let Author::Fleet(remote) = &author { Some(&remote.command) } else { None };
        if command.is_some() && command == before.last_command.as_ref() {
            return Ok(Outcome::of_a_repeat());
        }
        let (mut intent, outcome) = before.edited(&edit, confirm_within, host::uptime())?;
        intent.last_command = command.cloned().or(intent.last_command);
        if let (Some(running), Some(new)) = (&self.fleet, &intent.policy().fleet)
            && !running.satisfies(new)
        {
            return Err(intent::needs_a_restart("[fleet]").into());
        }
        if dry_run {
            return Ok(Outcome { dry_run, confirm_within_seconds: None, ..outcome });
        }
        // Once its own file is applied, a restart with that file counts as unchanged.
        let origin = match &edit {
            Edit::Apply(source) if self.file.as_ref() == Some(&source.path) => {
                store::digest(&intent.layers.lasting)
            }
            _ => self.origin.clone(),
        };
        if outcome.changed {
            let view = put_in_force(&mut self.datapath, &self.store, &intent, &origin)?;
            journal::changes(&self.events, &outcome.changes, &author);
            self.publish(view, intent);
        } else if origin != self.origin {
            self.store.prepare(&self.snapshot().intent, &origin)?.commit()?;
        }
        self.origin = origin;
        Ok(outcome)
    }

    fn reload(&mut self) -> Result<()> {
        let file = self
            .file
            .as_ref()
            .context("there is no file to read again, since the policy came from flags")?;
        let log = |problems: &Problems| {
            problems
                .0
                .iter()
                .take(journal::MOST_LINES)
                .for_each(|it| warn!("{}", Printable(&it.to_string())))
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
        let before = self.snapshot();
        let intent = before.intent.at(host::uptime());
        let is_rollback = before.intent.fallback.is_some() && intent.fallback.is_none();
        // A full disk must not keep a bad policy in force. The saved state has these deadlines too.
        let view = self
            .datapath
            .enforce(intent.policy(), OnFailure::Report)
            .context("cannot undo a change")?;
        let why = if is_rollback { "not confirmed in time" } else { "its time is up" };
        journal::changes(
            &self.events,
            &changes::between(&before.view.policy, &view.policy),
            &Author::Deadline(why),
        );
        self.publish(view, intent);
        self.datapath.settle()
    }

    fn refresh_calendar(&mut self) -> Result<()> {
        let mut intent = self.snapshot().intent.clone();
        if has_quotas(intent.policy()) {
            // A policy that the datapath has not seen is compiled afresh.
            intent.layers.effective = Arc::new(Policy::clone(intent.policy()));
            let view = self.datapath.enforce(intent.policy(), OnFailure::Report)?;
            self.publish(view, intent);
        }
        Ok(())
    }

    fn rescan(&mut self) -> Result<()> {
        let intent = self.snapshot().intent.clone();
        self.datapath.rescan()?;
        let view = self.datapath.enforce(intent.policy(), OnFailure::Report)?;
        self.publish(view, intent);
        self.datapath.settle()
    }

    fn publish(&mut self, view: Arc<View>, intent: Intent) {
        let (before, attachments) = (self.snapshot(), self.datapath.attachments.clone());
        journal::attachments(&self.events, &before.attachments, &attachments);
        self.snapshots.send_replace(Arc::new(Snapshot { view, attachments, intent, ..*before }));
    }
}

/// The order matters: whatever fails or kills us, the kernel and the store each hold a whole
/// policy, and the store holds every change that was acknowledged.
fn put_in_force(
    datapath: &mut Datapath,
    store: &Store,
    intent: &Intent,
    origin: &str,
) -> Result<Arc<View>> {
    let pending = store.prepare(intent, origin)?;
    let view = datapath.enforce(intent.policy(), OnFailure::Refuse)?;
    if let Err(error) = pending.commit().and_then(|()| datapath.settle()) {
        error!("the change is in force, but tidying up after it failed: {error:#}");
    }
    Ok(view)
}
