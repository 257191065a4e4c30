//! Many hosts over one RabbitMQ broker: events go out, commands come in, and pools and bans are shared.
//!
//! A node is one more client of its own daemon, on a thread of its own, so that nothing the broker
//! does or fails to do can hold up shaping or local control.

mod bans;
pub mod broker;
mod commands;
pub mod membership;
pub mod message;
mod node;
pub mod operator;
mod relay;
pub mod shares;
