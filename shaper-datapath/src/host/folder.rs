//! Listing folders.

use std::{fs, path::Path};

/// The names in a folder; none if it is not there.
pub fn names(folder: &Path) -> impl Iterator<Item = String> + use<> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
}
