//! All that shaper writes to disk. `docs/operations.md` lists the files and their versions.

pub mod database;
pub mod netns_owner;
pub mod policy_store;
pub mod records;
pub mod run_dir;
