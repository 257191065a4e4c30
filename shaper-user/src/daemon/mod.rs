//! The daemon's life: it takes the run directory, starts its helpers, obeys, and leaves.

pub mod database;
pub mod handle;
pub mod intent;
mod journal;
mod load;
pub mod overrides;
mod owner;
pub mod run_dir;
mod store;
mod surroundings;
mod vault;
mod watcher;

use std::{
    net::TcpListener,
    os::unix::net::UnixListener,
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
};

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use tokio::sync::watch;
use tracing::info;

use self::{
    handle::{EventReceiver, Events, Handle, RescanFlag},
    owner::Daemon,
    run_dir::RunDir,
    store::Store,
    vault::Vault,
};
use crate::{
    datapath::{self, Datapath, Options, host, pins::Pins},
    policy::{Policy, settings::Listen, values::OnExit},
};

pub struct Start {
    pub run_dir: RunDir,
    pub data_dir: PathBuf,
    pub policy: Policy,
    /// Where the policy comes from, unless from flags.
    pub file: Option<PathBuf>,
    pub diagnose: bool,
}

pub struct Listeners {
    pub control: UnixListener,
    pub metrics: Option<TcpListener>,
}

/// Runs until it is told to stop. `serve` starts the daemon's clients, and gets every event from the
/// very first. What it gives is dropped after the last change.
pub fn run<T>(
    start: Start,
    serve: impl FnOnce(Listeners, Handle, EventReceiver) -> Result<T>,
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
    // A port that is taken must not come to light after the limits have changed.
    let started = listen_for_metrics(&start.policy).and_then(|metrics| {
        let mut daemon = Daemon::start(start, events)?;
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
        Ok((serve(Listeners { control: lock.listen()?, metrics }, handle, all_events)?, daemon))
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
    if !policy.has_quotas() {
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

fn listen_for_metrics(policy: &Policy) -> Result<Option<TcpListener>> {
    let bind = |Listen(address)| {
        TcpListener::bind(address).with_context(|| format!("cannot serve metrics on {address}"))
    };
    policy.settings.metrics.map(bind).transpose()
}

/// Lifts the limits and forgets the policy. The caller holds the run directory's lock.
pub fn remove(run_dir: &RunDir) -> Result<()> {
    // In this order, a crash in between leaves limits with no stale policy to come back.
    Store::new(run_dir.path()).remove()?;
    datapath::remove(run_dir.path())
}
