//! The other end: sends a command to many nodes, and follows their events.

use std::{
    collections::{BTreeMap, VecDeque},
    convert::Infallible,
    pin::pin,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use lapin::{BasicProperties, Consumer, options::BasicPublishOptions, types::ShortString};
use shaper_engine::text::scaled;
use shaper_policy::model::fleet::Topic;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{info, warn};

use super::{
    broker::{Broker, CONTROL, EVENTS, Line, cause, is_too_large, pause_after, persistent_json},
    message::{Command, GZIP, NodeEvent, Reply, pack},
    relay::BATCH,
};
use crate::api::client::Request;

pub struct Call {
    pub topic: Topic,
    /// It ends early once so many nodes have answered.
    pub expect: Option<usize>,
    pub timeout: Duration,
    /// How long the command waits for a node that is away.
    pub expires_after: Duration,
}

impl Call {
    /// Gives the replies in the order of the nodes' names.
    pub async fn make(&self, broker: &Broker, request: Request) -> Result<Vec<Reply>> {
        let line = broker.open(CONTROL, "operator").await?;
        let replies = self.exchange(&line, broker.user(), request).await;
        line.close().await;
        replies.map_err(|error| anyhow!(cause(&error)))
    }

    async fn exchange(&self, line: &Line, user: &str, request: Request) -> Result<Vec<Reply>> {
        let inbox = line.queue(None, &[]).await?;
        let mut deliveries = line.consume_unacknowledged(inbox.clone()).await?;

        let command = Command::new(request, Timestamp::now().checked_add(self.expires_after)?)?;
        let id = ShortString::from(command.id.as_str());
        let properties = persistent_json(&command.id)
            .with_correlation_id(id.clone())
            .with_reply_to(inbox)
            .with_user_id(ShortString::try_new(user)?)
            .with_expiration(self.expires_after.as_millis().to_string().into())
            .with_content_encoding(GZIP.into());
        let packed = pack(&serde_json::to_vec(&command)?)?;
        let deadline = Instant::now() + self.timeout;
        self.publish(line, &packed, properties, deadline).await?;

        let mut replies = BTreeMap::new();
        while self.expect.is_none_or(|expected| replies.len() < expected)
            && let Ok(delivery) = timeout_at(deadline, deliveries.try_next()).await
        {
            let Ok(Some(delivery)) = delivery else {
                warn!("the command is sent, but the broker has gone before all could answer");
                break;
            };
            if delivery.properties.correlation_id().as_ref() == Some(&id)
                && let Ok(reply) = serde_json::from_slice::<Reply>(&delivery.data)
            {
                replies.entry(reply.node.clone()).or_insert(reply);
            }
        }
        Ok(replies.into_values().collect())
    }

    /// In a transaction, which is committed only once the broker has shown that it has read the
    /// message. Otherwise one that it held back under an alarm would arrive after we had failed.
    async fn publish(
        &self,
        line: &Line,
        body: &[u8],
        properties: BasicProperties,
        deadline: Instant,
    ) -> Result<()> {
        let (key, mut alarms) = (self.topic.to_string().into(), pin!(line.alarms()));
        let offer = async {
            let channel = line.spare_channel().await?;
            channel.tx_select().await?;
            let routed = BasicPublishOptions { mandatory: true, ..Default::default() };
            channel.basic_publish(CONTROL.into(), key, routed, body, properties).await?;
            // Any request will do, since the broker answers in order.
            channel.basic_qos(0, <_>::default()).await?;
            lapin::Result::Ok(channel)
        };
        let offered = tokio::select! {
            offered = timeout_at(deadline, offer) => offered.ok(),
            Some(Some(alarm)) = alarms.next() => bail!("the command is not sent: {alarm}"),
        };
        let channel = match offered
            .context("the command is not sent: the broker has not taken it in time")?
        {
            Err(error) if is_too_large(&error) => bail!(
                "the command is too large for the broker, even packed into {}: raise its `max_message_size`",
                scaled(body.len() as f64, "B")
            ),
            offered => offered?,
        };
        let committed = timeout_at(deadline, channel.tx_commit()).await.ok();
        committed
            .context("the broker has not confirmed the command, which may yet arrive")?
            .map_err(|error| {
                anyhow!(
                    "the broker has refused the command, at least for some nodes: {}",
                    cause(&error.into())
                )
            })?;
        let returned = channel.wait_for_confirms().await?;
        ensure!(returned.is_empty(), "no node subscribes to `{}`", self.topic);
        Ok(())
    }
}

pub struct Subscription {
    pub pattern: Topic,
    /// With none, the events of this connection's time only.
    pub queue: Option<String>,
    pub prefetch: u16,
}

impl Subscription {
    /// Acknowledges an event once `write` has returned. Only a first connection that fails ends it.
    pub async fn follow(
        &self,
        broker: &Broker,
        write: impl AsyncFn(NodeEvent) -> Result<()>,
    ) -> Result<Infallible> {
        let mut latest_ids = VecDeque::new();
        let mut session = self.open(broker).await.map_err(|error| anyhow!(cause(&error)))?;
        loop {
            while let Ok(Some(delivery)) = session.1.try_next().await {
                match serde_json::from_slice::<NodeEvent>(&delivery.data) {
                    Ok(event) if latest_ids.contains(&event.id) => {}
                    Ok(event) => {
                        latest_ids.truncate(16 * BATCH);
                        latest_ids.push_front(event.id.clone());
                        write(event).await?;
                    }
                    Err(why) => warn!("skipped what is no event: {why}"),
                }
                // If this fails, so does the next read.
                delivery.ack(<_>::default()).await.ok();
            }
            warn!("the broker has gone; waiting for it to return");
            for failures in 0.. {
                sleep(pause_after(failures)).await;
                if let Ok(reopened) = self.open(broker).await {
                    session = reopened;
                    break;
                }
            }
        }
    }

    async fn open(&self, broker: &Broker) -> Result<(Line, Consumer)> {
        let line = broker.open(EVENTS, "follower").await?;
        let queue = line.queue(self.queue.as_deref(), &[&self.pattern]).await?;
        line.channel.basic_qos(self.prefetch, <_>::default()).await?;
        let deliveries =
            line.channel.basic_consume(queue, "".into(), <_>::default(), <_>::default()).await?;
        info!("following the events under `{}`", self.pattern);
        Ok((line, deliveries))
    }
}
