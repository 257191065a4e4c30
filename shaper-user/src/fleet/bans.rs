//! Automatic bans on their way to the other nodes, and from them.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use futures_util::TryStreamExt;
use jiff::Timestamp;
use lapin::Consumer;
use serde::{Deserialize, Serialize};
use shaper_common::abi::{
    ban::{Network, Prefix},
    time::TICKS_PER_MS,
};
use shaper_engine::{
    clock::moment,
    report::bans::{NetworkName, Owner, SavedBan, net_of, prefix_of},
};
use shaper_policy::{
    model::{calendar::Moment, fleet::Topic},
    syntax::{quantity::Time, values::Net},
};
use tokio::{task::spawn_blocking, time::timeout};
use tracing::warn;

use super::{
    broker::{BANS, Line, persistent_json},
    message::unique_id,
    node::{Health, Node},
};

const VERSION: u32 = 1;
const BATCH: usize = 4096;
/// A connection that holds a message back for longer has been given up.
const LONGEST_TRANSIT: Duration = Duration::from_secs(30);
/// RabbitMQ refuses a time to live of 50 days.
const LONGEST_WAIT: Duration = Duration::from_hours(30 * 24);

#[derive(Serialize, Deserialize)]
struct News {
    version: u32,
    node: Arc<str>,
    sent: Timestamp,
    bans: Vec<SharedBan>,
}

#[derive(Serialize, Deserialize)]
struct SharedBan {
    address: Net,
    /// With none, it holds in all.
    #[serde(skip_serializing_if = "Option::is_none")]
    network: Option<NetworkName>,
    rule: Arc<str>,
    /// How old it was, and how long it had left, when it was sent.
    #[serde(default)]
    ms_old: u64,
    ms_left: u64,
}

pub async fn exchange(node: &Node, health: &Health<'_>) -> Result<Infallible> {
    let name = &node.settings.node;
    let line = node.broker.open(BANS, &format!("{name} bans")).await?;
    let queue = line.queue(Some(&format!("shaper.bans.{name}")), &[&Topic::any()]).await?;
    let backlog = line.inspect(&queue).await?.message_count();
    line.channel.basic_qos(16, <_>::default()).await?;
    line.channel.confirm_select(<_>::default()).await?;
    let deliveries =
        line.channel.basic_consume(queue, "".into(), <_>::default(), <_>::default()).await?;
    health.set_up();
    let both = async {
        tokio::select! {
            ended = send(node, &line) => ended,
            ended = take(node, deliveries, backlog) => ended,
        }
    };
    health.watching(&line, both).await
}

async fn send(node: &Node, line: &Line) -> Result<Infallible> {
    let name = node.settings.node.to_string();
    loop {
        line.check()?;
        let bans = node.daemon.bans.clone();
        let unshared = spawn_blocking(move || bans.unshared(BATCH)).await?;
        if unshared.is_empty() {
            timeout(Duration::from_secs(1), node.daemon.bans.made.notified()).await.ok();
            continue;
        }
        let news = News::of(&name, &unshared, moment());
        let properties = persistent_json(&unique_id()?)
            .with_expiration(news.lifetime().as_millis().to_string().into());
        let json = serde_json::to_vec(&news)?;
        let sent = line.channel.basic_publish(
            BANS.into(),
            name.as_str().into(),
            <_>::default(),
            &json,
            properties,
        );
        ensure!(sent.await?.await?.is_ack(), "the broker has refused a ban");
        let bans = node.daemon.bans.clone();
        spawn_blocking(move || bans.note_shared(&unshared)).await?;
    }
}

/// The first `backlog` messages have waited in the queue.
async fn take(node: &Node, mut deliveries: Consumer, mut backlog: u32) -> Result<Infallible> {
    while let Some(delivery) = deliveries.try_next().await? {
        let has_waited = backlog > 0 || delivery.redelivered;
        backlog = backlog.saturating_sub(1);
        // Every node may write to any queue, but only those that share bans to this exchange.
        if delivery.exchange.as_str() == BANS
            && delivery.routing_key.as_str() != node.settings.node.to_string()
        {
            let (daemon, json) = (node.daemon.clone(), delivery.data.clone());
            let taken = spawn_blocking(move || {
                let news = News::read(&json)?;
                let bans = news.in_force(has_waited, moment());
                daemon.bans.take_shared(&news.node, bans, &daemon.snapshot().view.policy)
            });
            taken.await?.unwrap_or_else(|error| warn!("fleet: {error:#}"));
        }
        delivery.ack(<_>::default()).await?;
    }
    bail!("the broker has closed the node's queue")
}

impl News {
    fn of(node: &str, bans: &[(Prefix, SavedBan)], now: Moment) -> Self {
        let shared = |(prefix, ban): &(Prefix, SavedBan)| SharedBan {
            address: net_of(*prefix),
            network: NetworkName::of(prefix.network()),
            rule: ban.text.clone(),
            ms_old: now.wall.duration_since(ban.since).as_millis().try_into().unwrap_or(0),
            ms_left: ban.until.saturating_sub(now.ticks) / TICKS_PER_MS,
        };
        Self {
            version: VERSION,
            node: node.into(),
            sent: now.wall,
            bans: bans.iter().map(shared).collect(),
        }
    }

    fn read(json: &[u8]) -> Result<Self> {
        let news: Self = serde_json::from_slice(json).context("skipped what is no list of bans")?;
        ensure!(news.version == VERSION, "skipped bans of version {}", news.version);
        let is_sound = |it: &SharedBan| {
            it.address.0.prefix_len() > 0 && Duration::from_millis(it.ms_left) <= Time::LONGEST
        };
        ensure!(news.bans.iter().all(is_sound), "skipped bans that no rule can have made");
        Ok(news)
    }

    /// The broker drops the message after this.
    fn lifetime(&self) -> Duration {
        Duration::from_millis(self.bans.iter().map(|ban| ban.ms_left).max().unwrap_or(0))
            .min(LONGEST_WAIT)
    }

    /// Only the wall clocks tell how old the message is. If what they say cannot be, they disagree,
    /// and it counts as new.
    fn in_force(&self, has_waited: bool, now: Moment) -> Vec<(Prefix, SavedBan)> {
        let oldest = LONGEST_TRANSIT + if has_waited { self.lifetime() } else { Duration::ZERO };
        let age = Duration::try_from(now.wall.duration_since(self.sent))
            .ok()
            .filter(|age| *age <= oldest);
        let age = age.unwrap_or_default();
        let bans = self.bans.iter().filter_map(|shared| {
            let left = Time(Duration::from_millis(shared.ms_left).checked_sub(age)?);
            let since = now.wall - age - Duration::from_millis(shared.ms_old).min(Time::LONGEST);
            let owner = Owner::Node(self.node.clone());
            let ban = SavedBan::new(owner, shared.rule.clone(), since, now.ticks + left.ticks());
            let network = shared.network.map_or(Network::ALL, Network::from);
            Some((prefix_of(shared.address).within(network), SavedBan { is_shared: true, ..ban }))
        });
        bans.collect()
    }
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;
    use shaper_common::abi::time::TICKS_PER_SECOND;

    use super::*;

    #[test]
    fn a_ban_keeps_its_deadline_unless_only_a_wrong_clock_could_tell_it() {
        let json = br#"{"version": 1, "node": "n", "sent": "1970-01-01T00:00:00Z",
                        "bans": [{"address": "192.0.2.1", "rule": "a", "ms_left": 600000}]}"#;
        let news = News::read(json).unwrap();
        for (has_waited, seconds_later, left) in [
            (false, 2, Some(598)),
            (false, 300, Some(600)),
            (false, -300, Some(600)),
            (true, 300, Some(300)),
            (true, 601, None),
            (true, 86_400, Some(600)),
        ] {
            let now =
                Moment { ticks: 0, wall: news.sent + SignedDuration::from_secs(seconds_later) };
            let found =
                news.in_force(has_waited, now).pop().map(|(_, ban)| ban.until / TICKS_PER_SECOND);
            assert_eq!(found, left, "{has_waited} {seconds_later}");
        }
    }

    #[test]
    fn a_ban_keeps_its_network_and_the_time_when_it_was_made() {
        let now = Moment { ticks: 0, wall: Timestamp::from_second(100).unwrap() };
        let since = now.wall - SignedDuration::from_secs(7);
        let ban = SavedBan::new(Owner::Rule, "a".into(), since, TICKS_PER_SECOND);
        let tagged = [NetworkName::Vlan(7), NetworkName::Vni(u32::MAX)].map(Network::from);
        for network in [Network::ALL, Network::UNTAGGED].into_iter().chain(tagged) {
            let prefix = prefix_of("192.0.2.1".parse().unwrap()).within(network);
            let json = serde_json::to_vec(&News::of("n", &[(prefix, ban.clone())], now)).unwrap();
            let taken = News::read(&json).unwrap().in_force(false, now).remove(0);
            assert_eq!((taken.0, taken.1.since), (prefix, since));
        }
    }
}
