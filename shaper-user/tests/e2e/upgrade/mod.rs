//! From the last release to this version. The release is the real program, built from its commit.
//!
//! A scenario that takes the old program as an argument also runs under `first_release`.

mod bans;
mod containers;
mod first_release;
#[cfg(feature = "fleet")]
mod fleet;
mod history;
mod host;
mod interface;
mod kills;
#[cfg(feature = "fleet")]
mod shares;
mod take_over;

use std::path::PathBuf;

use serde_json::Value as Json;
use shaper_lab::{net::Namespace, shaper::Shaper};

pub fn release() -> PathBuf {
    let path = std::env::var_os("SHAPER_RELEASED");
    path.expect("SHAPER_RELEASED names the released shaper: `cargo xtask test` sets it").into()
}

pub fn released(namespace: &Namespace) -> Shaper<'_> {
    Shaper::new(release(), namespace)
}

/// Asserts that `new` says all that `old` does. Its objects may have more keys.
#[track_caller]
fn assert_includes(new: &Json, old: &Json) {
    fn includes(new: &Json, old: &Json) -> bool {
        match (new, old) {
            (Json::Object(new), Json::Object(old)) => {
                old.iter().all(|(key, old)| new.get(key).is_some_and(|new| includes(new, old)))
            }
            (Json::Array(new), Json::Array(old)) => {
                new.len() == old.len() && new.iter().zip(old).all(|(new, old)| includes(new, old))
            }
            _ => new == old,
        }
    }
    assert!(includes(new, old), "before: {old}\nafter:  {new}");
}
