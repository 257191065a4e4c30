//! What a daemon that has gone has left attached.

use std::path::Path;

use anyhow::Result;
use shaper_engine::report::attachment::Point;

use super::{hooks::Hooks, queues::Queues};
use crate::{attach::netns_owner, bpf::pins::Pins, host::netlink::Netlink};

/// The hooks that are in force with no daemon behind them, each with the name of its interface.
pub fn list(run_dir: &Path) -> Result<Vec<(String, Point)>> {
    if !netns_owner::is_here(run_dir)? {
        return Ok(Vec::new());
    }
    let netlink = Netlink::open()?;
    let (hooks, devices) =
        (Hooks::find(Some(run_dir), Pins::find(run_dir).as_ref(), &netlink)?, netlink.devices()?);
    let name = |index| {
        devices.iter().find(|device| device.index == index).map(|device| device.name.clone())
    };
    Ok(hooks.sites().into_iter().filter_map(|(index, point)| Some((name(index)?, point))).collect())
}

/// Lifts the limits, and leaves the maps.
pub fn detach(run_dir: &Path) -> Result<()> {
    let (netlink, pins) = (Netlink::open()?, Pins::find(run_dir));
    Hooks::find(Some(run_dir), pins.as_ref(), &netlink)?.detach_all(&netlink)?;
    Queues::open(Some(run_dir))?.remove_all(&netlink)
}

/// Removes all that any daemon of this run directory has left in the kernel.
pub fn remove(run_dir: &Path) -> Result<()> {
    detach(run_dir)?;
    Pins::find(run_dir).into_iter().try_for_each(Pins::remove)?;
    netns_owner::release(run_dir);
    Ok(())
}
