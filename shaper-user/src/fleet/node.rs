//! What a node's connections share, and how they show in its status.

use std::{convert::Infallible, pin::pin, sync::Arc};

use anyhow::Result;
use futures_util::StreamExt;
use shaper_engine::report::status::{Connection, FleetStatus};
use shaper_policy::model::fleet::Fleet;
use tokio::sync::Notify;
use tracing::{info, warn};

use super::broker::{Broker, Line, cause, pause_after};
use crate::{api::client::Client, daemon::handle::Handle, state::spool::Spool};

pub struct Node {
    pub settings: Fleet,
    pub broker: Broker,
    pub client: Client,
    pub daemon: Handle,
    pub spool: Arc<Spool>,
    /// Tells of new events in the spool.
    pub spooled: Notify,
}

/// Picks one of a node's connections. They are apart, since a broker that is short of room stops
/// reading from those that publish.
type Side = fn(&mut FleetStatus) -> &mut Connection;

/// The status of one connection.
pub struct Health<'a> {
    node: &'a Node,
    what: &'static str,
    side: Side,
}

impl Node {
    pub fn report(&self, update: impl FnOnce(&mut FleetStatus)) {
        self.daemon.fleet.send_modify(|status| status.as_mut().map_or((), update));
    }

    pub fn health(&self, what: &'static str, side: Side) -> Health<'_> {
        Health { node: self, what, side }
    }
}

impl Health<'_> {
    /// Starts `session` again whenever it fails.
    pub async fn keep_up(
        self,
        session: impl AsyncFn(&Node, &Self) -> Result<Infallible>,
    ) -> Infallible {
        self.node.report(|status| _ = (self.side)(status));
        let mut failures = 0;
        loop {
            let Err(error) = session(self.node, &self).await;
            failures = if self.set_down(cause(&error)) { 0 } else { failures + 1 };
            tokio::time::sleep(pause_after(failures)).await;
        }
    }

    pub fn set_up(&self) {
        self.node.report(|status| {
            let up = Connection { connected: true, error: None };
            if !std::mem::replace((self.side)(status), up).connected {
                info!("fleet: connected to {} for {}", self.node.broker.url, self.what);
            }
        });
    }

    /// Tells whether it was up.
    pub fn set_down(&self, why: String) -> bool {
        let mut was_up = false;
        self.node.report(|status| {
            let connection = (self.side)(status);
            if connection.error.as_ref() != Some(&why) {
                warn!("fleet: no {} for now: {why}", self.what);
            }
            was_up = connection.connected;
            *connection = Connection { connected: false, error: Some(why) };
        });
        was_up
    }

    /// Runs `session`, and shows when the broker blocks its line. A blocked line stays open, and
    /// goes on by itself.
    pub async fn watching(
        &self,
        line: &Line,
        session: impl Future<Output = Result<Infallible>>,
    ) -> Result<Infallible> {
        let (mut alarms, mut session) = (pin!(line.alarms()), pin!(session));
        loop {
            tokio::select! {
                ended = &mut session => return ended,
                Some(alarm) = alarms.next() => match alarm {
                    Some(why) => drop(self.set_down(why)),
                    None => self.set_up(),
                },
            }
        }
    }
}
