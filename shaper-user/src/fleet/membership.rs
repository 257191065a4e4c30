//! A daemon's part in a fleet, from its start to its end.

use std::{
    convert::Infallible,
    path::Path,
    sync::Arc,
    thread::{self, JoinHandle},
};

use anyhow::Result;
use tokio::sync::{Notify, oneshot};
use tracing::error;

use super::{
    broker::{Broker, cause, pause_after},
    commands,
    node::{Health, Node},
    relay,
};
use crate::{
    api::client::{Client, block_on},
    daemon::handle::{EventReceiver, Handle},
    policy::model::fleet::Fleet,
    report::status::FleetStatus,
    state::spool::Spool,
};

/// All that can be checked before the daemon touches the host.
#[derive(Clone)]
pub struct Membership {
    settings: Fleet,
    broker: Broker,
    client: Client,
    spool: Arc<Spool>,
}

/// When this is dropped, the last events go into the spool.
pub struct Running(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

impl Membership {
    pub fn new(settings: &Fleet, client: Client, data_dir: &Path) -> Result<Self> {
        let broker = Broker::new(settings.url.clone(), settings.ca_file.as_deref())?;
        let spool = Arc::new(Spool::new(data_dir, settings.max_spooled_events));
        Ok(Self { settings: settings.clone(), broker, client, spool })
    }

    pub fn verify(&self) -> Result<()> {
        self.spool.verify()
    }

    pub fn start(&self, daemon: Handle, events: EventReceiver) -> Running {
        let Self { settings, broker, client, spool } = self.clone();
        daemon.fleet.send_replace(Some(FleetStatus {
            node: settings.node.to_string(),
            url: broker.url.to_string(),
            accept_commands: settings.accept_commands,
            ..FleetStatus::default()
        }));
        let node = Node { settings, broker, client, daemon, spool, spooled: Notify::new() };
        let (stop, stopped) = oneshot::channel();
        let thread = thread::spawn(move || {
            block_on(run(&node, events, stopped))
                .unwrap_or_else(|error| error!("fleet: {error:#}"));
        });
        Running(Some((stop, thread)))
    }
}

async fn run(node: &Node, events: EventReceiver, stopped: oneshot::Receiver<()>) -> Result<()> {
    let events_out = keep_up(node, node.health("events", |it| &mut it.events), relay::publish);
    let commands_in = keep_up(node, node.health("commands", |it| &mut it.commands), commands::obey);
    tokio::select! {
        () = relay::collect(node, events, stopped) => Ok(()),
        (never, _) = futures_util::future::join(events_out, commands_in) => match never {},
    }
}

/// Starts `session` again whenever it fails.
async fn keep_up(
    node: &Node,
    health: Health<'_>,
    session: impl AsyncFn(&Node, &Health) -> Result<Infallible>,
) -> Infallible {
    let mut failures = 0;
    loop {
        let Err(error) = session(node, &health).await;
        failures = if health.set_down(cause(&error)) { 0 } else { failures + 1 };
        tokio::time::sleep(pause_after(failures)).await;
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
