//! Events on their way out: from the daemon into the spool, and from there to the broker.

use std::{convert::Infallible, iter, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use shaper_common::abi::counters::HostCounter;
use shaper_engine::report::{events::Event, status::Stored};
use tokio::{
    sync::{
        broadcast::error::{RecvError, TryRecvError},
        oneshot,
    },
    time::timeout,
};
use tracing::error;

use super::{
    broker::{EVENTS, Line, persistent_json},
    message::{NodeEvent, unique_id},
    node::{Health, Node},
};
use crate::daemon::events::EventReceiver;

/// So many may be sent twice, if the connection ends before all are confirmed.
pub const BATCH: usize = 256;
const CHECK_CONNECTION_EVERY: Duration = Duration::from_secs(1);

/// Spools events until it is told to stop, and then those that are left.
pub async fn collect(node: &Node, mut events: EventReceiver, mut stopped: oneshot::Receiver<()>) {
    let lagged = |count| {
        node.daemon.count(HostCounter::LostEvent, count);
        Arc::new(Event::lost(count, "the spool's disk is too slow"))
    };
    let mut is_failing = false;
    loop {
        let first = tokio::select! {
            event = events.recv() => match event {
                Err(RecvError::Lagged(count)) => Some(lagged(count)),
                event => event.ok(),
            },
            _ = &mut stopped => None,
        };
        let is_last = first.is_none();
        let more = iter::from_fn(|| match events.try_recv() {
            Err(TryRecvError::Lagged(count)) => Some(lagged(count)),
            event => event.ok(),
        });
        let batch = Vec::from_iter(first.into_iter().chain(more));
        let spooled = spool(node, &batch).inspect_err(|error| {
            node.daemon.count(HostCounter::LostEvent, batch.len() as u64);
            if !is_failing {
                error!("fleet: events are being lost: {error:#}");
            }
        });
        is_failing = spooled.is_err();
        if is_last {
            return;
        }
    }
}

fn spool(node: &Node, events: &[Arc<Event>]) -> Result<()> {
    let name = node.settings.node.to_string();
    let signed = events.iter().map(|event| {
        Ok(NodeEvent { id: unique_id()?, node: name.clone(), event: Event::clone(event) })
    });
    node.spool.push(&signed.collect::<Result<Vec<_>>>()?)?;
    node.spooled.notify_one();
    report_counts(node)
}

fn report_counts(node: &Node) -> Result<()> {
    let counts = node.daemon.unrestored.track(Stored::Spool, node.spool.counts())?;
    node.report(|status| (status.spooled, status.overflowed) = counts);
    Ok(())
}

/// Sends the oldest events, and forgets them once the broker has answered for all.
pub async fn publish(node: &Node, health: &Health<'_>) -> Result<Infallible> {
    report_counts(node)?;
    let line = node.broker.open(EVENTS, &format!("{} events", node.settings.node)).await?;
    line.channel.confirm_select(<_>::default()).await?;
    health.watching(&line, send_spooled(node, &line, health)).await
}

async fn send_spooled(node: &Node, line: &Line, health: &Health<'_>) -> Result<Infallible> {
    loop {
        line.check()?;
        let batch = node.spool.oldest::<NodeEvent>(BATCH)?;
        let mut confirms = Vec::new();
        for (_, event) in &batch {
            let key = format!("{}.{}", event.node, event.event.kind).into();
            let (json, properties) = (serde_json::to_vec(event)?, persistent_json(&event.id));
            let sent =
                line.channel.basic_publish(EVENTS.into(), key, <_>::default(), &json, properties);
            confirms.push(sent.await?);
        }
        for confirm in confirms {
            ensure!(confirm.await?.is_ack(), "the broker has refused an event");
        }
        // Only now, or a broker that forbids publishing would seem to come and go.
        if !line.is_blocked() {
            health.set_up();
        }
        match batch.last() {
            Some((last, _)) => node.spool.forget_up_to(*last).and_then(|()| report_counts(node))?,
            None => drop(timeout(CHECK_CONNECTION_EVERY, node.spooled.notified()).await),
        }
    }
}
