//! Keeps the files of the run directory that cannot be read, since the daemon writes new ones in
//! their place. A database needs none of this: it stays where it is, and its saves wait.

use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::{Error, anyhow};

/// Moves `files` into a new folder `unread-N`, and adds to the error `why` where they are.
pub fn set_aside(run_dir: &Path, files: impl IntoIterator<Item = PathBuf>, why: &Error) -> Error {
    let mut folders = (1..).map(|number| run_dir.join(format!("unread-{number}")));
    let folder = folders.find(|it| !it.exists()).expect("some number is free");
    let keep = |file: PathBuf| {
        fs::rename(&file, folder.join(file.file_name().ok_or(io::ErrorKind::InvalidInput)?))
    };
    let made = DirBuilder::new().mode(0o700).create(&folder);
    match made.and_then(|()| files.into_iter().try_for_each(keep)) {
        Ok(()) => anyhow!("{why:#}; it is kept in {}", folder.display()),
        Err(error) => anyhow!("{why:#}; it cannot be kept in {}: {error}", folder.display()),
    }
}
