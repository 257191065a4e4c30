//! One thread owns the state and makes every change, one at a time. `docs/operations.md` has the
//! protocol that lets it die at any moment.

pub mod handle;
pub mod intent;
pub mod run_dir;
mod store;
mod surroundings;

use std::{
    os::unix::net::UnixListener,
    path::PathBuf,
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use tokio::sync::watch;
use tracing::{error, info, warn};

use self::{
    handle::{Change, Handle, Order, RescanFlag, Snapshot},
    intent::{Edit, Intent, Outcome},
    run_dir::RunDir,
    store::Store,
};
use crate::{
    datapath::{
        self, Attachment, Datapath, OnFailure, Options, choice, host, pins::Pins, view::View,
    },
    policy::{Policy, Source, changes, problems::Problems, values::OnExit},
    report::status::{RuleStatus, waiting_for},
    text::Printable,
};

const MOST_LINES_LOGGED: usize = 20;
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub struct Start {
    pub run_dir: RunDir,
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
    snapshots: watch::Sender<Arc<Snapshot>>,
}

/// Runs until it is told to stop. `serve` starts the tasks that answer on the socket.
pub fn run(start: Start, serve: impl FnOnce(UnixListener, Handle) -> Result<()>) -> Result<()> {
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
    let started = Daemon::start(start).and_then(|mut daemon| {
        let _within_runtime = tasks.enter();
        daemon.datapath.take_diagnostics().map(surroundings::forward).transpose()?;
        serve(lock.listen()?, Handle { orders: sender, snapshots: daemon.snapshots.subscribe() })?;
        Ok(daemon)
    });
    let mut daemon = match started {
        Err(error) if inherits => return Err(error.context("the earlier limits stay in force")),
        Err(error) => return remove(&run_dir).and(Err(error)),
        Ok(daemon) => daemon,
    };
    info!("ready");
    sd_notify::notify(&[NotifyState::Ready]).ok();

    let on_exit = daemon.obey(&orders, &rescan);
    sd_notify::notify(&[NotifyState::Stopping]).ok();
    if on_exit == OnExit::Keep && daemon.snapshot().pinned {
        info!("stopped; the limits stay in force until `shaper detach`");
        return Ok(());
    }
    daemon.datapath.detach_all()?;
    drop(daemon);
    remove(&run_dir)?;
    info!("stopped; the limits are lifted");
    Ok(())
}

/// Lifts the limits and forgets the policy. The caller holds the run directory's lock.
pub fn remove(run_dir: &RunDir) -> Result<()> {
    // In this order, a crash in between leaves limits with no stale policy to come back.
    Store::new(run_dir.path()).remove()?;
    datapath::remove(run_dir.path())
}

impl Daemon {
    fn start(Start { run_dir, policy, file, diagnose }: Start) -> Result<Self> {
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
        let restored = store.restore(&origin)?.map(|intent| intent.at(host::uptime()));
        let options = Options { diagnose, ..Options::default() };
        let mut datapath = Datapath::open(
            Some(run_dir.path()),
            pins.as_ref(),
            policy.settings.max_flows,
            options,
        )?;
        if datapath.is_attached() {
            let policy =
                if restored.is_some() { "with their live changes" } else { "with a new policy" };
            info!("taking over the limits in force, {policy}");
        }
        let intent = restored.unwrap_or_else(|| Intent::new(policy));
        let view = put_in_force(&mut datapath, &store, &intent, &origin)?;

        let attachments = datapath.attachments.clone();
        log_attachments(&[], &attachments);
        for name in waiting_for(&view.policy, &attachments) {
            warn!("no interface matches `{name}` yet; it is limited as soon as it appears");
        }
        log_lines(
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
                    reply.send(self.change(*change)).ok();
                    Ok(())
                }
                Ok(Order::Rescan) => {
                    rescan.lower();
                    self.rescan().context("cannot follow the interfaces")
                }
                Ok(Order::Reload) => self.reload().context("the policy stays as it was"),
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
        Change { edit, dry_run, confirm_within, user }: Change,
    ) -> Result<Outcome> {
        let (intent, outcome) =
            self.snapshot().intent.edited(&edit, confirm_within, host::uptime())?;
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
            let by = user.map(|user| format!(" (by user {user})")).unwrap_or_default();
            log_lines(outcome.changes.iter().map(|change| format!("{change}{by}")));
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
                .take(MOST_LINES_LOGGED)
                .for_each(|it| warn!("{}", Printable(&it.to_string())))
        };
        let source = Source::with_its_files(file).inspect_err(log)?;
        let outcome = self.change(Change {
            edit: Edit::Apply(source),
            dry_run: false,
            confirm_within: None,
            user: None,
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
        log_lines(
            changes::between(&before.view.policy, &view.policy)
                .iter()
                .map(|it| format!("{it} ({why})")),
        );
        self.publish(view, intent);
        self.datapath.settle()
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
        log_attachments(&before.attachments, &attachments);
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

fn log_attachments(before: &[Attachment], after: &[Attachment]) {
    for gone in before.iter().filter(|old| after.iter().all(|new| new.name != old.name)) {
        info!("{}: no longer limited", gone.name);
    }
    for Attachment { name, hook, why, attached, error, .. } in
        after.iter().filter(|new| !before.contains(new))
    {
        let points = Vec::from_iter(attached.iter().map(|point| point.name())).join(" and ");
        match error {
            Some(error) => error!("{name}: not limited as it should be: {error}"),
            None => info!("{name}: attached at {points} ({}: {why})", choice::name(*hook)),
        }
    }
}

fn log_lines(mut lines: impl ExactSizeIterator<Item = String>) {
    lines.by_ref().take(MOST_LINES_LOGGED).for_each(|line| info!("{}", Printable(&line)));
    if lines.len() > 0 {
        info!("and {} more", lines.len());
    }
}
