//! HTTP and JSON on the daemon's Unix socket. `docs/api.md` lists the routes.

mod attacks;
mod bans;
mod body;
mod changes;
pub mod client;
pub mod containers;
pub mod history;
mod metrics;
mod reply;
mod reports;
mod routes;
pub mod server;
pub mod subscribers;
mod wire;

pub use self::wire::*;
