//! The daemon's life: it takes the run directory, starts its helpers, obeys, and leaves.

pub mod bans;
mod control_loop;
mod defence;
pub mod desired_state;
mod enforcer;
pub mod handle;
mod journal;
mod load;
pub mod overrides;
mod quota_sync;
mod signals;
mod start;
mod watcher;

use std::{
    net::TcpListener,
    os::unix::net::UnixListener,
    path::Path,
    sync::{Arc, mpsc},
    thread,
};

use anyhow::{Context, Result, anyhow};
use sd_notify::NotifyState;
use tokio::sync::{
    mpsc::{UnboundedReceiver, unbounded_channel},
    watch,
};
use tracing::info;

pub use self::quota_sync::NotSaved;
pub use self::start::Start;
use self::{
    bans::{Bans, SavedBans},
    control_loop::Daemon,
    handle::{EventReceiver, Events, Handle, RescanFlag},
    quota_sync::QuotaSync,
};
use crate::{
    datapath::{
        Datapath, Options, Witness,
        attach::leftovers,
        bpf::{ban_tables::BanTables, pins::Pins},
    },
    host,
    policy::{Policy, model::settings::Listen, syntax::values::OnExit},
    state::{lock::Lock, policy_store::PolicyStore, run_dir::RunDir},
};

pub struct Listeners {
    /// The socket, and later each one that replaces it.
    pub control: UnboundedReceiver<UnixListener>,
    pub metrics: Option<TcpListener>,
}

/// Runs until it is told to stop. `verify` can refuse the start before any limit has changed. `serve`
/// starts the daemon's clients, and gets every event from the very first. What it gives is dropped
/// after the last change.
pub fn run<T>(
    start: Start,
    verify: impl FnOnce() -> Result<()>,
    serve: impl FnOnce(Listeners, Handle, EventReceiver) -> Result<T>,
) -> Result<()> {
    host::check_kernel()?;
    host::check_capabilities()?;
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

    let mut store = PolicyStore::new(run_dir.path());
    let inherits = store.exists() || !leftovers::list(run_dir.path())?.is_empty();
    let (file, fleet) = (start.file.clone(), start.policy.fleet.clone());
    let (sockets, control) = unbounded_channel();
    let events = Events::new();
    let all_events = events.subscribe();
    // A port that is taken must not come to light after the limits have changed.
    let started = verify().and_then(|()| listen_for_metrics(&start.policy)).and_then(|metrics| {
        let saved_bans = SavedBans::load(&start.data_dir)?;
        let (mut enforcer, quota_sync) = start.enforce(&mut store, events)?;
        let bans = Arc::new(Bans::restore(
            saved_bans,
            &enforcer.snapshot().view,
            enforcer.events.clone(),
        )?);
        let _within_runtime = executor.enter();
        enforcer.datapath.take_diagnostics().map(signals::forward).transpose()?;
        let handle = Handle {
            tasks: sender,
            snapshots: enforcer.snapshots.subscribe(),
            events: enforcer.events.clone(),
            fleet: watch::Sender::new(None),
            quotas: quota_sync.clone(),
            bans: bans.clone(),
            attacks: Arc::default(),
        };
        tokio::spawn(watcher::watch(handle.clone(), enforcer.datapath.notices()?));
        tokio::spawn(load::report(handle.clone()));
        tokio::spawn(defence::watch(handle.clone()));
        let daemon = handle.clone();
        thread::spawn(move || daemon.bans.keep_up(&daemon));
        tokio::spawn(signals::follow_calendar(handle.clone()));
        let (saver, daemon) = (quota_sync.clone(), handle.clone());
        thread::spawn(move || saver.keep_saving(|| daemon.refresh_calendar()));
        sockets.send(lock.listen()?)?;
        Ok((serve(Listeners { control, metrics }, handle, all_events)?, enforcer, quota_sync, bans))
    });
    let (clients, enforcer, quota_sync, bans) = match started {
        Err(error) if inherits => return Err(error.context("the earlier limits stay in force")),
        Err(error) => return remove(&run_dir).and(Err(error)),
        Ok(started) => started,
    };
    info!("ready");
    sd_notify::notify(&[NotifyState::Ready]).ok();

    let mut daemon = Daemon { enforcer, store, lock: &mut lock, sockets, file, fleet };
    let (on_exit, mut enforcer) = (daemon.obey(&tasks, &rescan), daemon.enforcer);
    sd_notify::notify(&[NotifyState::Stopping]).ok();
    drop(clients);
    let policy = enforcer.snapshot().view.policy.clone();
    let save = || {
        let quotas = quota_sync.save();
        bans.save_all(&policy).and(quotas)
    };
    if on_exit == OnExit::Keep && enforcer.snapshot().pinned {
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

pub const KEPT_IN_THE_KERNEL: &str = "the limits are lifted, and the kernel keeps the bans and what quotas have counted for the next start or `shaper detach`";

/// Saves the bans that rules have made, and what quotas have counted, with no daemon there. The caller holds the run directory's lock.
pub fn save_state(run_dir: &RunDir, data_dir: &Path) -> Result<()> {
    let (Some(pins), Some(desired)) =
        (Pins::find(run_dir.path()), PolicyStore::new(run_dir.path()).restore(None)?)
    else {
        return Ok(());
    };
    let policy = desired.policy();
    if !policy.has_quotas() && !BanTables::are_pinned(&pins) {
        return Ok(());
    }
    let view = Datapath::open(
        Some(run_dir.path()),
        Some(&pins),
        policy.settings.max_flows,
        Options::default(),
    )?
    .inspect(policy)?;
    let save_bans =
        || Bans::restore(SavedBans::load(data_dir)?, &view, Events::new())?.save_all(policy);
    if BanTables::are_pinned(&pins) {
        save_bans().context(NotSaved)?;
    }
    let quota_sync = QuotaSync::new(data_dir)?;
    quota_sync.before_switch(&view).context(NotSaved)?;
    quota_sync.after_switch(Some(&Arc::new(view)));
    quota_sync.save()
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
    PolicyStore::new(run_dir.path()).remove()?;
    leftovers::remove(run_dir.path())
}
