//! A daemon's part in a fleet, from its start to its end.

use std::{
    convert::Infallible,
    path::PathBuf,
    thread::{self, JoinHandle},
};

use anyhow::Result;
use tokio::sync::{Notify, oneshot};
use tracing::{error, info, warn};

use super::{
    broker::{Broker, cause, pause_after},
    commands, relay,
    spool::Spool,
};
use crate::{
    api::client::{Client, block_on},
    daemon::handle::{EventReceiver, Handle},
    policy::model::fleet::Fleet,
    report::status::{Connection, FleetStatus},
};

/// All that can be checked before the daemon touches the host.
pub struct Membership {
    settings: Fleet,
    broker: Broker,
    client: Client,
    data_dir: PathBuf,
}

pub(super) struct Node {
    pub settings: Fleet,
    pub broker: Broker,
    pub client: Client,
    pub daemon: Handle,
    pub spool: Spool,
    /// Tells of new events in the spool.
    pub spooled: Notify,
}

/// When this is dropped, the last events go into the spool.
pub struct Running(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

/// Picks one of a node's two connections. They are apart, since a broker that is short of room stops
/// reading from those that publish.
type Side = fn(&mut FleetStatus) -> &mut Connection;

impl Membership {
    pub fn new(settings: &Fleet, client: Client, data_dir: PathBuf) -> Result<Self> {
        let broker = Broker::new(settings.url.clone(), settings.ca_file.as_deref())?;
        Ok(Self { settings: settings.clone(), broker, client, data_dir })
    }

    pub fn start(self, daemon: Handle, events: EventReceiver) -> Running {
        let Self { settings, broker, client, data_dir } = self;
        daemon.fleet.send_replace(Some(FleetStatus {
            node: settings.node.to_string(),
            url: broker.url.to_string(),
            accept_commands: settings.accept_commands,
            ..FleetStatus::default()
        }));
        let spool = Spool::new(data_dir.join("fleet.redb"), settings.max_spooled_events);
        let node = Node { settings, broker, client, daemon, spool, spooled: Notify::new() };
        let (stop, stopped) = oneshot::channel();
        let thread = thread::spawn(move || {
            block_on(node.run(events, stopped)).unwrap_or_else(|error| error!("fleet: {error:#}"));
        });
        Running(Some((stop, thread)))
    }
}

impl Node {
    pub fn report(&self, update: impl FnOnce(&mut FleetStatus)) {
        self.daemon.fleet.send_modify(|status| status.as_mut().map_or((), update));
    }

    async fn run(&self, events: EventReceiver, stopped: oneshot::Receiver<()>) -> Result<()> {
        let events_out = self.keep_up("events", |it| &mut it.events, relay::publish);
        let commands_in = self.keep_up("commands", |it| &mut it.commands, commands::obey);
        tokio::select! {
            () = relay::collect(self, events, stopped) => Ok(()),
            (never, _) = futures_util::future::join(events_out, commands_in) => match never {},
        }
    }

    /// Starts `session` again whenever it fails. It calls its second argument once it is connected.
    async fn keep_up(
        &self,
        what: &str,
        side: Side,
        session: impl AsyncFn(&Self, &dyn Fn()) -> Result<Infallible>,
    ) -> Infallible {
        let mut failures = 0;
        loop {
            let connected = || {
                info!("fleet: connected to {} for {what}", self.broker.url);
                self.report(|it| *side(it) = Connection { connected: true, error: None });
            };
            let Err(error) = session(self, &connected).await;
            let error = cause(&error);
            self.report(|status| {
                let connection = side(status);
                failures = if connection.connected { 0 } else { failures + 1 };
                if connection.error.as_ref() != Some(&error) {
                    warn!("fleet: no {what} for now: {error}");
                }
                *connection = Connection { connected: false, error: Some(error) };
            });
            tokio::time::sleep(pause_after(failures)).await;
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            thread.join().ok();
        }
    }
}
