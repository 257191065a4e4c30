//! The connection that carries heartbeats and loans.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use futures_util::{StreamExt, stream::SelectAll};
use lapin::{
    BasicProperties, Consumer,
    options::QueueDeclareOptions,
    types::{AMQPValue, FieldTable, ShortString},
};
use shaper_engine::clock::uptime;
use shaper_policy::model::fleet::Topic;
use tokio::{sync::broadcast, time::Instant};
use tracing::warn;
use xxhash_rust::xxh3::xxh3_128;

use super::{
    allocator::{Allocator, STEP},
    message::{Limit, Message},
};
use crate::fleet::{
    broker::{Line, SHARES},
    message::unique_id,
    node::{Health, Node},
};

/// The broker drops a loan that nobody has wanted for so long.
pub const LOAN_LIFETIME: Duration = Duration::from_millis(200);
/// And a heartbeat, which matters only if a node has stopped reading.
const HEARTBEAT_LIFETIME: Duration = Duration::from_secs(5);

/// The messages of each step. Those that find no connection are dropped.
pub type Outbox = broadcast::Sender<Vec<Message>>;

struct Session<'a> {
    line: &'a Line,
    allocator: &'a RefCell<Allocator>,
    deliveries: SelectAll<Consumer>,
    /// The limits whose queues it has made sure of, and the tags of its consumers there.
    declared: BTreeSet<Limit>,
    borrowing: BTreeMap<Limit, ShortString>,
    has_warned: bool,
}

pub async fn run(
    node: &Node,
    health: &Health<'_>,
    allocator: &RefCell<Allocator>,
    outbox: &Outbox,
) -> Result<Infallible> {
    let name = &node.settings.node;
    let line = &node.broker.open(SHARES, &format!("{name} shares")).await?;
    // A new name each time, since the broker may not know yet that the last connection has ended.
    let inbox = format!("shaper.shares.{name}.{}", unique_id()?);
    let exclusive = QueueDeclareOptions { exclusive: true, ..Default::default() };
    let inbox =
        line.queue_with(&inbox, exclusive, expiring(HEARTBEAT_LIFETIME), &[&Topic::any()]).await?;
    let deliveries = SelectAll::from_iter([line.consume_unacknowledged(inbox).await?]);
    let (declared, borrowing) = <_>::default();
    let session = Session { line, allocator, deliveries, declared, borrowing, has_warned: false };
    allocator.borrow_mut().hurry();
    let both = async {
        tokio::select! {
            ended = session.exchange(outbox.subscribe()) => ended,
            ended = watch_echo(line, health, allocator) => ended,
        }
    };
    health.watching(line, both).await
}

/// TCP may take minutes to notice that a link is back. A new connection is quicker.
async fn watch_echo(
    line: &Line,
    health: &Health<'_>,
    allocator: &RefCell<Allocator>,
) -> Result<Infallible> {
    let mut last_fine = Instant::now();
    loop {
        tokio::time::sleep(STEP).await;
        line.check()?;
        let allocator = allocator.borrow();
        let is_fine = allocator.is_online(uptime()) || !allocator.has_business();
        if is_fine && !line.is_blocked() {
            health.set_up();
        }
        if is_fine || line.is_blocked() {
            last_fine = Instant::now();
        }
        ensure!(
            last_fine.elapsed() < allocator.patience(),
            "its heartbeats do not come back from the broker"
        );
    }
}

impl Session<'_> {
    async fn exchange(
        mut self,
        mut outbox: broadcast::Receiver<Vec<Message>>,
    ) -> Result<Infallible> {
        loop {
            tokio::select! {
                delivery = self.deliveries.next() => {
                    let Some(delivery) = delivery else { bail!("the broker has closed the node's queue") };
                    self.hear(&delivery?.data);
                }
                messages = outbox.recv() => {
                    for message in messages.unwrap_or_default() {
                        publish(self.line, &message).await?;
                    }
                    self.follow_demand().await?;
                }
            }
        }
    }

    fn hear(&mut self, json: &[u8]) {
        match Message::read(json) {
            Ok(message) => self.allocator.borrow_mut().hear(&message, uptime()),
            Err(_) if std::mem::replace(&mut self.has_warned, true) => {}
            Err(why) => warn!(
                "fleet: skipped a message about shared pools, and will not say so again: {why}"
            ),
        }
    }

    /// Consumes from the queues of the limits of which it wants more, and from no others.
    async fn follow_demand(&mut self) -> Result<()> {
        let wanted = BTreeSet::from_iter(
            self.allocator
                .borrow()
                .holdings
                .iter()
                .filter(|it| it.1.credit.wants_loans)
                .map(|it| it.0.clone()),
        );
        for (_, tag) in
            Vec::from_iter(self.borrowing.extract_if(.., |limit, _| !wanted.contains(limit)))
        {
            self.line.channel.basic_cancel(tag, <_>::default()).await?;
        }
        for limit in wanted {
            let queue = queue_of(&limit);
            if self.declared.insert(limit.clone()) {
                let durable = QueueDeclareOptions { durable: true, ..Default::default() };
                self.line.queue_with(&queue, durable, expiring(LOAN_LIFETIME), &[]).await?;
            }
            if !self.borrowing.contains_key(&limit) {
                let consumer = self.line.consume_unacknowledged(queue.into()).await?;
                self.borrowing.insert(limit, consumer.tag());
                self.deliveries.push(consumer);
            }
        }
        let is_alive =
            |tag: &ShortString| self.deliveries.iter().any(|consumer| consumer.tag() == *tag);
        ensure!(self.borrowing.values().all(is_alive), "the broker has closed a queue of loans");
        Ok(())
    }
}

pub async fn publish(line: &Line, message: &Message) -> Result<()> {
    let (exchange, key) = match message {
        Message::Loan { limit, .. } => ("", queue_of(limit)),
        Message::Heartbeat { report, .. } => (SHARES, report.node.to_string()),
        Message::Forget { node } => (SHARES, node.to_string()),
    };
    let (json, properties) = (message.to_json()?, BasicProperties::default());
    line.channel
        .basic_publish(exchange.into(), key.into(), <_>::default(), &json, properties)
        .await?;
    Ok(())
}

/// A pool's name may be longer than a queue's.
fn queue_of(Limit { pool, side, in_packets }: &Limit) -> String {
    let unit = if *in_packets { "packets" } else { "bytes" };
    format!("shaper.loans.{:032x}.{}.{unit}", xxh3_128(pool.as_bytes()), *side as u32)
}

/// A quorum queue would write each message to disk.
fn expiring(lifetime: Duration) -> FieldTable {
    let mut arguments = FieldTable::default();
    arguments.insert("x-message-ttl".into(), AMQPValue::LongInt(lifetime.as_millis() as i32));
    arguments.insert("x-queue-type".into(), AMQPValue::LongString("classic".into()));
    arguments
}
