//! The network namespace that a run directory belongs to. Its records name devices by index, and
//! in any other namespace those are other devices.

use std::{fs, path::Path};

use anyhow::{Context, Result, bail};

use crate::{
    datapath::{
        attach::{clsact, queues},
        bpf::pins::Pins,
    },
    host::{self, folder::names},
};

const RECORD: &str = "namespace";

/// Tells whether what the folder records is about this namespace. Fails if it is about another one
/// that the user can still go to.
pub fn is_here(run_dir: &Path) -> Result<bool> {
    let Ok(record) = fs::read_to_string(run_dir.join(RECORD)) else { return Ok(true) };
    let Some((cookie, name)) = record.split_once(' ') else { return Ok(true) };
    if cookie == host::namespace_cookie()?.to_string() {
        return Ok(true);
    }
    let (folder, ours) = (run_dir.display(), host::namespace_name().unwrap_or_default());
    match name {
        _ if name == ours => Ok(false),
        "" => bail!("{folder} belongs to another network namespace: leave out --netns"),
        _ if host::has_namespace(name) => {
            bail!("{folder} belongs to network namespace `{name}`: give --netns {name}")
        }
        _ => Ok(false),
    }
}

/// Makes the folder this namespace's, and forgets the devices of one that has gone.
pub fn claim(run_dir: &Path) -> Result<()> {
    if !is_here(run_dir)? {
        let links = Pins::find(run_dir).map(|pins| pins.links());
        let links = links.iter().flat_map(|links| names(links).map(|name| links.join(name)));
        let records = names(run_dir)
            .filter(|name| name.starts_with(clsact::MARKER) || name.starts_with(queues::RECORD));
        links.chain(records.map(|name| run_dir.join(name))).try_for_each(fs::remove_file)?;
    }
    let (path, name) = (run_dir.join(RECORD), host::namespace_name().unwrap_or_default());
    let record = format!("{} {name}", host::namespace_cookie()?);
    // Not written again, so that `detach` works on a full disk.
    if fs::read_to_string(&path).is_ok_and(|earlier| earlier == record) {
        return Ok(());
    }
    fs::write(&path, record).with_context(|| format!("cannot write {}", path.display()))
}

pub fn release(run_dir: &Path) {
    fs::remove_file(run_dir.join(RECORD)).ok();
}
