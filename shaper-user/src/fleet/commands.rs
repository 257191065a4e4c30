//! Commands on their way in: from the node's queue to its daemon's API, one at a time.

use std::convert::Infallible;

use anyhow::{Result, bail, ensure};
use futures_util::TryStreamExt;
use jiff::Timestamp;
use lapin::{BasicProperties, message::Delivery, options::BasicConsumeOptions};
use serde_json::{Value as Json, json};
use tracing::warn;

use super::{
    broker::CONTROL,
    message::{Answer, Command, Reply},
    node::Node,
};
use crate::{
    api::{Failure, client::Request},
    daemon::{desired_state::Outcome, handle::Remote},
};

pub async fn obey(node: &Node, connected: &dyn Fn()) -> Result<Infallible> {
    let name = &node.settings.node;
    let line = node.broker.open(CONTROL, &format!("{name} commands")).await?;
    let patterns = Vec::from_iter(node.settings.subscribe.iter().chain([name]));
    let queue = line.queue(Some(&format!("shaper.node.{name}")), &patterns).await?;
    line.channel.basic_qos(1, <_>::default()).await?;
    // Two nodes of one name would each get half of the commands.
    let alone = BasicConsumeOptions { exclusive: true, ..Default::default() };
    let mut deliveries =
        line.channel.basic_consume(queue, "".into(), alone, <_>::default()).await?;
    connected();

    while let Some(delivery) = deliveries.try_next().await? {
        // Every node may write to any queue, in order to answer. Only operators have this exchange.
        // The queue also keeps the bindings of earlier settings, which AMQP has no way to list.
        let is_for_us = delivery.exchange.as_str() == CONTROL
            && patterns.iter().any(|pattern| pattern.matches(delivery.routing_key.as_str()));
        let result = if is_for_us { Some(carry_out(node, &delivery).await) } else { None };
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
        let Some(caller) = delivery.properties.reply_to().clone() else { continue };
        let json = serde_json::to_vec(&Reply { node: name.to_string(), result })?;
        let properties = BasicProperties::default()
            .with_content_type("application/json".into())
            .with_correlation_id(delivery.properties.correlation_id().clone().unwrap_or_default());
        line.channel.basic_publish("".into(), caller, <_>::default(), &json, properties).await?;
    }
    bail!("the broker has closed the node's queue")
}

async fn carry_out(node: &Node, delivery: &Delivery) -> Result<Json> {
    ensure!(node.settings.accept_commands, "`accept_commands` is off on this node");
    let (command, now) = (Command::read(&delivery.data)?, Timestamp::now());
    ensure!(now <= command.expires, "the command has expired: it is {now:.0} on this node");
    if !command.only_reads() && node.spool.has_seen(&command)? {
        return Ok(json!(Outcome::of_a_repeat()));
    }
    // The broker has checked that this is who logged in.
    let operator = delivery.properties.user_id().as_ref().map(ToString::to_string);
    let remote = Some(Remote { command: command.id.clone(), operator });
    let answer = node.client.fetch(Request { remote, ..command.request.clone() }).await?;
    if !command.only_reads()
        && let Err(error) = node.spool.remember(&command, now)
    {
        warn!("fleet: {error:#}");
    }
    Ok(serde_json::from_slice(&answer)?)
}
