//! All that shaper writes to disk. `docs/operations.md` lists the files and their versions.

pub mod attack_store;
pub mod ban_store;
pub mod change_store;
mod checked_file;
mod container_store;
pub mod database;
mod deadline;
pub mod departures;
pub mod desired;
pub mod history;
pub mod last_good;
pub mod lock;
mod packed_file;
pub mod policy_store;
pub mod quota_store;
pub mod run_dir;
#[cfg(feature = "fleet")]
pub mod share_store;
#[cfg(feature = "fleet")]
pub mod spool;
pub mod token_store;
pub mod unban_log;
mod unread;
