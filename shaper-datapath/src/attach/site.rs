//! The places where a program can run, and how a daemon marks what it puts there.

use std::path::Path;

use shaper_engine::report::attachment::Point;

/// A hook of one device, by the device's index.
pub type Site = (u32, Point);

/// Tells what the daemons of one run directory make from what others do.
pub fn instance(run_dir: Option<&Path>) -> u16 {
    xxhash_rust::xxh3::xxh3_64(run_dir.map_or(&[], |it| it.as_os_str().as_encoded_bytes())) as u16
}
