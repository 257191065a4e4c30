//! A daemon's part in a fleet, from its start to its end.

use std::{
    path::Path,
    sync::Arc,
    thread::{self, JoinHandle},
};

use anyhow::Result;
use shaper_engine::report::status::FleetStatus;
use shaper_policy::model::fleet::Fleet;
use tokio::sync::{Notify, oneshot};
use tracing::error;

use super::{bans, broker::Broker, commands, node::Node, relay, shares};
use crate::{
    api::client::{Client, block_on},
    daemon::{events::EventReceiver, handle::Handle},
    state::{share_store::ShareStore, spool::Spool},
};

/// All that can be checked before the daemon touches the host.
#[derive(Clone)]
pub struct Membership {
    settings: Fleet,
    broker: Broker,
    client: Client,
    spool: Arc<Spool>,
    store: Arc<ShareStore>,
}

/// When this is dropped, the last events go into the spool, and the node gives up its parts.
pub struct Running(Vec<Worker>);

type Worker = (oneshot::Sender<()>, JoinHandle<()>);

impl Membership {
    pub fn new(settings: &Fleet, client: Client, data_dir: &Path) -> Result<Self> {
        let broker = Broker::new(settings.url.clone(), settings.ca_file.as_deref())?;
        let spool = Arc::new(Spool::new(data_dir, settings.max_spooled_events));
        Ok(Self {
            settings: settings.clone(),
            broker,
            client,
            spool,
            store: ShareStore::new(data_dir).into(),
        })
    }

    pub fn start(&self, daemon: Handle, events: EventReceiver) -> Running {
        let Self { settings, broker, client, spool, store } = self.clone();
        daemon.fleet.send_replace(Some(FleetStatus {
            node: settings.node.to_string(),
            url: broker.url.to_string(),
            accept_commands: settings.accept_commands,
            ..FleetStatus::default()
        }));
        let node =
            Arc::new(Node { settings, broker, client, daemon, spool, spooled: Notify::new() });
        let for_shares = node.clone();
        Running(vec![
            spawn(async move |stopped| run(&node, events, stopped).await),
            // On a thread of its own, since the other waits for the disk.
            spawn(async move |stopped| shares::run(&for_shares, store, stopped).await),
        ])
    }
}

fn spawn(work: impl AsyncFnOnce(oneshot::Receiver<()>) -> Result<()> + Send + 'static) -> Worker {
    let (stop, stopped) = oneshot::channel();
    let run = move || block_on(work(stopped)).unwrap_or_else(|error| error!("fleet: {error:#}"));
    (stop, thread::spawn(run))
}

async fn run(node: &Node, events: EventReceiver, stopped: oneshot::Receiver<()>) -> Result<()> {
    let events_out = node.health("events", |it| &mut it.events).keep_up(relay::publish);
    let commands_in = node.health("commands", |it| &mut it.commands).keep_up(commands::serve);
    let bans = node.health("bans", |it| it.bans.get_or_insert_default()).keep_up(bans::exchange);
    tokio::select! {
        () = relay::collect(node, events, stopped) => Ok(()),
        never = events_out => match never {},
        never = commands_in => match never {},
        never = bans, if node.settings.share_bans => match never {},
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        for (stop, thread) in self.0.drain(..) {
            drop(stop);
            thread.join().ok();
        }
    }
}
