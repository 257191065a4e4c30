//! Lists folders, and puts back what somebody has deleted from them.

use std::{collections::HashSet, fs, os::unix::fs::DirBuilderExt, path::Path};

use anyhow::{Context, Result};

/// The names in a folder; none if it is not there.
pub fn names(folder: &Path) -> impl Iterator<Item = String> + use<> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
}

/// Makes a folder that only its owner can open, unless it is there.
pub fn make(folder: &Path) -> Result<()> {
    let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(folder);
    made.with_context(|| format!("cannot make {}", folder.display()))
}

/// Calls `create` for each of the named `files` that the folder lacks. Tells whether the folder or
/// any of them had vanished.
pub fn restore<T>(
    folder: Option<&Path>,
    files: impl IntoIterator<Item = (impl AsRef<str>, T)>,
    create: impl Fn(&Path, T) -> Result<()>,
) -> Result<bool> {
    let Some(folder) = folder else { return Ok(false) };
    let mut any_vanished = !folder.exists();
    if any_vanished {
        make(folder)?;
    }
    let present: HashSet<String> = names(folder).collect();
    for (name, file) in files.into_iter().filter(|(name, _)| !present.contains(name.as_ref())) {
        create(&folder.join(name.as_ref()), file)?;
        any_vanished = true;
    }
    Ok(any_vanished)
}
