//! Commands on their way in: from the node's queue to its daemon's API, one at a time.

use std::convert::Infallible;

use anyhow::{Result, anyhow, bail, ensure};
use futures_util::TryStreamExt;
use jiff::Timestamp;
use lapin::{
    BasicProperties, Consumer, message::Delivery, options::BasicConsumeOptions, types::ShortString,
};
use serde_json::{Value as Json, json};
use shaper_engine::text::scaled;
use shaper_policy::model::fleet::Topic;
use tracing::warn;

use super::{
    broker::{CONTROL, Line, is_too_large},
    message::{Answer, Command, GZIP, Reply, unpack},
    node::{Health, Node},
};
use crate::{api::Failure, daemon::outcome::Outcome};

pub async fn serve(node: &Node, health: &Health<'_>) -> Result<Infallible> {
    let name = &node.settings.node;
    let line = node.broker.open(CONTROL, &format!("{name} commands")).await?;
    let patterns = Vec::from_iter(node.settings.subscribe.iter().chain([name]));
    let queue = line.queue(Some(&format!("shaper.node.{name}")), &patterns).await?;
    line.channel.basic_qos(1, <_>::default()).await?;
    // Two nodes of one name would each get half of the commands. A quorum queue ignores that a
    // consumer is exclusive, so we also count them, and again in case two have come at once.
    let twin =
        format!("another node is named `{name}`, and takes its commands: give each its own `node`");
    let found = line.inspect(&queue).await?;
    ensure!(found.consumer_count() == 0, twin);
    let alone = BasicConsumeOptions { exclusive: true, ..Default::default() };
    let deliveries =
        line.channel.basic_consume(queue.clone(), "".into(), alone, <_>::default()).await?;
    ensure!(line.inspect(&queue).await?.consumer_count() <= 1, twin);
    health.set_up();
    health.watching(&line, take(node, &line, deliveries, &patterns, found.message_count())).await
}

/// The first `backlog` commands have waited in the queue.
async fn take(
    node: &Node,
    line: &Line,
    mut deliveries: Consumer,
    patterns: &[&Topic],
    mut backlog: u32,
) -> Result<Infallible> {
    while let Some(delivery) = deliveries.try_next().await? {
        let has_waited = backlog > 0 || delivery.redelivered;
        backlog = backlog.saturating_sub(1);
        // Every node may write to any queue, in order to answer. Only operators have this exchange.
        // The queue also keeps the bindings of earlier settings, which AMQP has no way to list.
        let is_for_us = delivery.exchange.as_str() == CONTROL
            && patterns.iter().any(|pattern| pattern.matches(delivery.routing_key.as_str()));
        let result =
            if is_for_us { Some(carry_out(node, &delivery, has_waited).await) } else { None };
        // First, so that an answer that the broker refuses cannot block the queue.
        delivery.ack(<_>::default()).await?;
        let Some(result) = result else { continue };
        let result = match result {
            Ok(answer) => Answer::Done { answer },
            Err(error) => {
                warn!("fleet: refused a command: {error:#}");
                Answer::Refused(Failure::from(&error))
            }
        };
        if let Some(caller) = delivery.properties.reply_to() {
            let id = delivery.properties.correlation_id().clone().unwrap_or_default();
            reply(node, line, [caller, &id], result).await?;
        }
    }
    bail!("the broker has closed the node's queue")
}

/// An answer that is too large for the broker gives way to a refusal that says so.
async fn reply(
    node: &Node,
    line: &Line,
    [caller, id]: [&ShortString; 2],
    result: Answer,
) -> Result<()> {
    let json = |result| serde_json::to_vec(&Reply { node: node.settings.node.to_string(), result });
    let send = async |json: &[u8]| {
        let properties = BasicProperties::default()
            .with_content_type("application/json".into())
            .with_correlation_id(id.clone());
        let channel = line.spare_channel().await?;
        channel.confirm_select(<_>::default()).await?;
        let sent =
            channel.basic_publish("".into(), caller.clone(), <_>::default(), json, properties);
        sent.await?.await.map(drop)
    };
    let answer = json(result)?;
    match send(&answer).await {
        Err(error) if is_too_large(&error) => {
            let why = anyhow!(
                "the command is carried out, but its answer of {} is too large for the broker: \
                 ask for less, or raise the broker's `max_message_size`",
                scaled(answer.len() as f64, "B")
            );
            Ok(send(&json(Answer::Refused(Failure::from(&why)))?).await?)
        }
        sent => Ok(sent?),
    }
}

async fn carry_out(node: &Node, delivery: &Delivery, has_waited: bool) -> Result<Json> {
    ensure!(node.settings.accept_commands, "`accept_commands` is off on this node");
    let command = match delivery.properties.content_encoding() {
        Some(encoding) if encoding.as_str() == GZIP => Command::read(&unpack(&delivery.data)?)?,
        _ => Command::read(&delivery.data)?,
    };
    let now = Timestamp::now();
    ensure!(now <= command.expires, "the command has expired: it is {now:.0} on this node");
    if !command.only_reads() && node.spool.has_seen(&command.id, command.expires) {
        return Ok(json!(Outcome::of_a_repeat()));
    }
    // The broker has checked that this is who logged in.
    let operator = delivery.properties.user_id().as_ref().map(ToString::to_string);
    let answer = node.client.fetch(command.request(operator, has_waited)).await?;
    if !command.only_reads()
        && let Err(error) = node.spool.remember(&command.id, command.expires, now)
    {
        warn!("fleet: {error:#}");
    }
    Ok(serde_json::from_slice(&answer)?)
}
