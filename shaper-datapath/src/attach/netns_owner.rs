//! The network namespace that a run directory belongs to. Its records name devices by index, and
//! in any other namespace those are other devices.

use std::{fs, path::Path};

use anyhow::{Result, bail};

use crate::{
    attach::records,
    host::{self, folder},
};

/// It holds the namespace's cookie, a space, and its name if it has one.
const RECORD: &str = "namespace";

#[derive(PartialEq)]
struct Owner {
    cookie: u64,
    name: String,
}

impl Owner {
    fn current() -> Result<Self> {
        let name = host::namespace_name().unwrap_or_default();
        Ok(Self { cookie: host::namespace_cookie()?, name })
    }

    fn read(run_dir: &Path) -> Option<Self> {
        let record = fs::read_to_string(run_dir.join(RECORD)).ok()?;
        let (cookie, name) = record.split_once(' ')?;
        Some(Self { cookie: cookie.parse().ok()?, name: name.into() })
    }

    fn write(&self, path: &Path) -> Result<()> {
        records::write(path, format!("{} {}", self.cookie, self.name).as_bytes())
    }

    /// Fails if it is another namespace, and the user can still go there.
    fn is(&self, current: &Self, run_dir: &Path) -> Result<bool> {
        let folder = run_dir.display();
        match self.name.as_str() {
            _ if self.cookie == current.cookie => Ok(true),
            name if name == current.name => Ok(false),
            "" => bail!("{folder} belongs to another network namespace: leave out --netns"),
            name if host::has_namespace(name) => {
                bail!("{folder} belongs to network namespace `{name}`: give --netns {name}")
            }
            _ => Ok(false),
        }
    }
}

/// Tells whether what the folder records is about this namespace. Fails if it is about another one
/// that the user can still go to.
pub fn is_here(run_dir: &Path) -> Result<bool> {
    Owner::read(run_dir).map_or(Ok(true), |owner| owner.is(&Owner::current()?, run_dir))
}

/// Makes the folder this namespace's, and forgets the devices of one that has gone.
pub fn claim(run_dir: &Path) -> Result<()> {
    let current = Owner::current()?;
    match Owner::read(run_dir) {
        // Not written again, so that `detach` works on a full disk.
        Some(owner) if owner == current => return Ok(()),
        Some(owner) if !owner.is(&current, run_dir)? => records::forget_devices(run_dir)?,
        _ => {}
    }
    current.write(&run_dir.join(RECORD))
}

/// Writes the record again if it has vanished, and tells whether it had.
pub fn restore(run_dir: Option<&Path>) -> Result<bool> {
    folder::restore(run_dir, [(RECORD, ())], |path, ()| Owner::current()?.write(path))
}

pub fn release(run_dir: &Path) {
    fs::remove_file(run_dir.join(RECORD)).ok();
}
