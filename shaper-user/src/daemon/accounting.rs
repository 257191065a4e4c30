//! What the kernel counts and the disk has to keep: the use of quotas, the history and bans.

use std::{path::Path, sync::Arc, thread};

use anyhow::{Context, Result};
use jiff::Timestamp;
use shaper_datapath::{
    Datapath, Options, SwitchObserver,
    bpf::{ban_tables::BanTables, pins::Pins},
};
use shaper_engine::{report::status::Stored, view::View};
use shaper_policy::{Policy, syntax::files::Files};
use tracing::error;

use super::{
    bans::{Bans, SavedBans},
    events::Events,
    handle::Handle,
    history::History,
    not_saved::NotSaved,
    quota_sync::QuotaSync,
    unrestored::Unrestored,
};
use crate::state::{policy_store::PolicyStore, run_dir::RunDir};

pub const KEPT_IN_THE_KERNEL: &str = "the limits are lifted, and the kernel keeps what quotas have counted, \
    the bans and the rest of the history for the next start or `shaper detach`";

#[derive(Clone)]
pub(super) struct Accounting {
    pub quotas: Arc<QuotaSync>,
    pub history: Arc<History>,
}

impl SwitchObserver for Accounting {
    fn before_switch(&self, next: &View) -> Result<()> {
        self.history.before_switch(next).and(self.quotas.before_switch(next))
    }

    fn after_switch(&self, in_force: Option<&Arc<View>>) {
        self.history.after_switch(in_force);
        self.quotas.after_switch(in_force);
    }
}

impl Accounting {
    pub fn new(
        run_dir: &RunDir,
        data_dir: &Path,
        last_policy: Option<Arc<Policy>>,
        unrestored: &Unrestored,
    ) -> Result<Self> {
        let quotas = QuotaSync::new(run_dir.path(), data_dir, unrestored.clone())?;
        let history = History::new(run_dir.path(), data_dir, last_policy, unrestored.clone());
        Ok(Self { quotas: quotas.into(), history: history.into() })
    }

    /// Each gets a thread, so that quotas never wait for the history.
    pub fn keep_saving(&self, daemon: Handle) -> Result<()> {
        let Self { quotas, history } = self.clone();
        thread::spawn(move || quotas.keep_saving(|| daemon.refresh_calendar()));
        thread::Builder::new().name("history".into()).spawn(move || history.keep_saving())?;
        Ok(())
    }

    /// The last save of a process.
    pub fn save(&self) -> Result<()> {
        let quotas = self.quotas.save();
        match self.history.save(Timestamp::now()) {
            Err(error) if quotas.is_err() => {
                error!("{error:#}");
                quotas
            }
            history => quotas.and(history),
        }
    }
}

/// Saves what was counted with no daemon there. The caller holds the run directory's lock.
pub fn save_counts(run_dir: &RunDir, data_dir: &Path) -> Result<()> {
    let (store, unrestored) = (PolicyStore::new(run_dir.path()), Unrestored::default());
    let Some(pins) = Pins::find(run_dir.path()) else { return Ok(()) };
    let open = |policy: &Policy| {
        let max_flows = policy.settings.max_flows;
        Datapath::open(Some(run_dir.path()), Some(&pins), max_flows, Options::default())
    };
    let Some(saved) = store.load(&Files::default()).transpose() else { return Ok(()) };
    let desired = match saved.and_then(|it| it.desired) {
        Ok(desired) => desired,
        Err(error) => {
            // Maps that no start could take over are not worth keeping.
            open(&Policy::default())?;
            return Err(error.context(NotSaved::WITHOUT_POLICY));
        }
    };
    let containers = unrestored.track(Stored::Containers, store.containers()).unwrap_or_default();
    let desired = desired.with_containers(containers);
    // The first release kept no history, and its counters reach new maps only under a daemon.
    let (policy, has_history) = (desired.policy(), pins.first_layout().is_none());
    if !has_history && !policy.has_quotas() {
        return Ok(());
    }
    let mut datapath = open(policy)?;
    let view = Arc::new(datapath.stage(policy, Default::default())?);
    let accounting = Accounting::new(run_dir, data_dir, Some(policy.clone()), &unrestored)?;
    accounting.before_switch(&view).context(NotSaved::QUOTAS)?;
    accounting.after_switch(Some(&view));
    let saved = accounting.save();
    if BanTables::are_pinned(&pins) {
        let bans = SavedBans::load(data_dir, &unrestored).context(NotSaved::BANS)?;
        Bans::restore(bans, &datapath, policy, Events::new())?.save_all(policy)?;
    }
    saved
}
