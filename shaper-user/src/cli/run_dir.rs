//! `shaper detach` and `shaper prepare`, which work on the run directory and not through a daemon.

use std::os::unix::fs::chown;

use anyhow::{Context, Result, bail};
use nix::unistd::User;
use serde_json::json;
use shaper_datapath::{attach::leftovers, bpf::pins::Pins, host};
use shaper_engine::text::Printable;

use super::{global::Global, output::say};
use crate::{daemon, state::lock::Lock};

pub fn detach(global: &Global) -> Result<()> {
    host::check_capabilities()?;
    let run_dir = global.run_dir()?;
    let _lock = Lock::take(&run_dir)?;
    let mut interfaces =
        Vec::from_iter(leftovers::list(run_dir.path())?.into_iter().map(|(name, _)| name));
    interfaces.dedup();
    // The limits go first, so that nothing is counted after the save.
    leftovers::detach(run_dir.path())?;
    match daemon::save_counts(&run_dir, &global.data_dir()) {
        Err(error) if error.is::<daemon::NotSaved>() => {
            bail!("{error:#}; {}", daemon::KEPT_IN_THE_KERNEL)
        }
        Err(error) => {
            say(format!("warning: what was counted since the daemon stopped is lost: {error:#}"))
        }
        Ok(()) => {}
    }
    daemon::remove(&run_dir)?;
    global.report(&json!({"changed": !interfaces.is_empty(), "interfaces": interfaces}), |_| {
        if interfaces.is_empty() {
            "nothing was attached".into()
        } else {
            format!("detached from {}", Printable(&interfaces.join(", ")))
        }
    })
}

pub fn prepare(user: &str, global: &Global) -> Result<()> {
    let user = User::from_name(user)?.with_context(|| {
        format!("there is no user `{user}`: make one with `useradd --system {user}`")
    })?;
    let run_dir = global.run_dir()?;
    run_dir.make()?;
    let pins = Pins::find_or_mount(run_dir.path())?;
    for folder in [run_dir.path(), pins.root()] {
        let given = chown(folder, Some(user.uid.as_raw()), Some(user.gid.as_raw()));
        given.with_context(|| {
            format!("cannot hand {} over; run this with sudo", folder.display())
        })?;
    }
    global.report(&json!({"run_dir": run_dir.path()}), |_| run_dir.path().display().to_string())
}
