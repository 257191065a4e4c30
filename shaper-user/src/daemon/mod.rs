//! The daemon's life: it takes the run directory, starts its helpers, makes changes, and stops.

mod accounting;
pub mod author;
pub mod bans;
pub mod change_log;
mod clamping;
pub mod containers;
mod control_loop;
pub mod defence;
pub mod edit;
mod enforcer;
pub mod events;
mod first_policy;
pub mod handle;
pub mod history;
pub mod journal;
mod load;
mod monitor;
pub mod mutex;
mod not_saved;
pub mod outcome;
pub mod overrides;
mod quota_sync;
mod signals;
mod start;
pub mod tokens;
pub mod unrestored;
mod watcher;

use std::{
    os::unix::net::UnixListener,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
};

use anyhow::{Result, anyhow};
use sd_notify::NotifyState;
use shaper_datapath::{attach::leftovers, host};
use shaper_policy::{
    Policy,
    syntax::{problems::Problems, values::OnExit},
};
use tokio::sync::{
    mpsc::{UnboundedReceiver, unbounded_channel},
    watch,
};
use tracing::info;

pub use self::{
    accounting::{KEPT_IN_THE_KERNEL, save_counts},
    not_saved::NotSaved,
    start::Start,
};
use self::{
    bans::{Bans, SavedBans},
    control_loop::Daemon,
    defence::Defence,
    events::{EventReceiver, Events},
    first_policy::FirstPolicy,
    handle::{Handle, RescanFlag},
    tokens::Tokens,
    unrestored::Unrestored,
};
use crate::state::{
    database, departures::Departures, history::HistoryStore, last_good::LastGood, lock::Lock,
    policy_store::PolicyStore, quota_store::QuotaStore, run_dir::RunDir,
};

/// The control socket, and later each one that replaces it.
pub type Sockets = UnboundedReceiver<UnixListener>;

/// Runs until it is told to stop. `bind` opens ports before any limit changes. `serve` starts the
/// daemon's clients, and gets every event from the very first. What it gives is dropped after the
/// last change.
pub fn run<P, T>(
    start: Start,
    policy: Result<Policy, Problems>,
    bind: impl FnOnce(&Policy) -> Result<P>,
    serve: impl FnOnce((Sockets, P), Handle, EventReceiver) -> Result<T>,
) -> Result<()> {
    host::requirements::check()?;
    let run_dir = start.run_dir.clone();
    let mut lock = Lock::take(&run_dir)?;

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(4)
        .build()?;
    let executor = runtime.handle().clone();
    thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
    let (sender, tasks) = mpsc::channel();
    let rescan = RescanFlag::default();
    let within_runtime = executor.enter();
    signals::watch(&sender, rescan.clone())?;
    drop(within_runtime);

    let mut store = PolicyStore::new(run_dir.path()).started_with(start.file.as_deref());
    let last_good = start.file.as_ref().map(|file| LastGood::new(&start.data_dir, file));
    let inherits = store.exists() || !leftovers::list(run_dir.path())?.is_empty();
    let (sockets, control) = unbounded_channel();
    let events = Events::new();
    let (all_events, is_leaving) = (events.subscribe(), Arc::new(AtomicBool::new(false)));
    let first = FirstPolicy::choose(policy, start.or_last_good, (&store, last_good.as_ref()));
    let started = first.and_then(|first| {
        let (ports, refusal) = (bind(first.desired.policy())?, first.refusal.clone());
        database::ensure_unused(&start.data_dir)?;
        let unrestored = Unrestored::default();
        let saved_bans = SavedBans::load(&start.data_dir, &unrestored)?;
        let defence = Arc::new(Defence::restore(&start.data_dir, &unrestored));
        let (mut enforcer, accounting) =
            start.enforce(first, (&mut store, last_good.as_ref()), events, &unrestored)?;
        let bans = Arc::new(Bans::restore(
            saved_bans,
            &enforcer.datapath,
            &enforcer.snapshot().view.policy,
            enforcer.events.clone(),
        )?);
        let _within_runtime = executor.enter();
        enforcer.datapath.take_diagnostics().map(signals::forward).transpose()?;
        let handle = Handle {
            tasks: sender,
            snapshots: enforcer.snapshots.subscribe(),
            events: enforcer.events.clone(),
            is_leaving: Arc::clone(&is_leaving),
            fleet: watch::Sender::new(None),
            web: watch::Sender::new(None),
            change_log: enforcer.change_log.clone(),
            tokens: Arc::new(Tokens::restore(&start.data_dir, &unrestored)),
            quotas: accounting.quotas.clone(),
            history: accounting.history.clone(),
            bans: bans.clone(),
            clamping: watch::Sender::default(),
            defence: defence.clone(),
            unrestored,
            refused_reload: watch::Sender::new(refusal),
            policy_save_error: watch::Sender::default(),
        };
        tokio::spawn(watcher::watch(handle.clone(), enforcer.datapath.notices()?));
        tokio::spawn(load::report(handle.clone()));
        tokio::spawn(clamping::watch(handle.clone()));
        tokio::spawn(defence::watch(handle.clone()));
        tokio::spawn(monitor::ping(handle.clone()));
        let daemon = handle.clone();
        thread::Builder::new().name("monitor".into()).spawn(move || monitor::keep_up(&daemon))?;
        let daemon = handle.clone();
        thread::spawn(move || daemon.bans.keep_up(|| daemon.snapshot().view.clone()));
        let change_log = handle.change_log.clone();
        thread::spawn(move || change_log.keep_saving());
        tokio::spawn(signals::follow_cgroups(
            handle.clone(),
            enforcer.datapath.cgroups.changed.clone(),
        ));
        accounting.keep_saving(handle.clone())?;
        sockets.send(lock.listen()?)?;
        Ok((serve((control, ports), handle.clone(), all_events)?, enforcer, accounting, handle))
    });
    let (clients, enforcer, accounting, handle) = match started {
        Err(error) if inherits => return Err(error.context("the earlier limits stay in force")),
        Err(error) => return remove(&run_dir).and(Err(error)),
        Ok(started) => started,
    };
    info!("ready");
    sd_notify::notify(&[NotifyState::Ready]).ok();

    let Start { file, fleet, .. } = start;
    let mut daemon =
        Daemon { enforcer, store, last_good, handle, lock: &mut lock, sockets, file, fleet };
    let on_exit = daemon.run_until_stopped(&tasks, &rescan);
    let Daemon { mut enforcer, handle: Handle { bans, defence, .. }, .. } = daemon;
    sd_notify::notify(&[NotifyState::Stopping]).ok();
    let keeps_limits = on_exit == OnExit::Keep && enforcer.snapshot().pinned;
    is_leaving.store(!keeps_limits, Ordering::Relaxed);
    drop(clients);
    defence.save(true);
    enforcer.change_log.save();
    let policy = enforcer.snapshot().view.policy.clone();
    let save = || bans.save_all(&policy).and(accounting.save());
    if keeps_limits {
        info!("stopped; the limits stay in force until `shaper detach`");
        return save();
    }
    enforcer.datapath.wiring.detach_all()?;
    let saved = save();
    if enforcer.snapshot().pinned {
        saved.as_ref().map_err(|error| anyhow!("{error:#}; {KEPT_IN_THE_KERNEL}"))?;
    }
    drop(enforcer);
    remove(&run_dir)?;
    info!("stopped; the limits are lifted");
    saved
}

/// Lifts the limits and forgets the policy. The caller holds the run directory's lock.
pub fn remove(run_dir: &RunDir) -> Result<()> {
    // In this order, a crash in between leaves limits with no stale policy to come back.
    PolicyStore::new(run_dir.path()).remove()?;
    leftovers::remove(run_dir.path())?;
    HistoryStore::remove_copy(run_dir.path())?;
    QuotaStore::remove_note(run_dir.path())?;
    Departures::remove(run_dir.path())
}
