//! HTTP and JSON on the daemon's Unix socket and its ports. `docs/api.md` lists the routes.

mod attacks;
mod bans;
mod body;
mod changes;
pub mod client;
pub mod containers;
pub mod history;
mod metrics;
mod peer;
mod reply;
mod reports;
mod routes;
pub mod server;
pub mod subscribers;
pub mod tokens;
mod turns;
pub mod web;
mod wire;

pub use self::wire::*;
