//! Reads what the kernel measures, steers the rates that adapt, and sends their pings.

use std::{collections::HashMap, net::IpAddr, sync::MutexGuard, thread, time::Duration};

use anyhow::Result;
use shaper_common::abi::id::Id;
use shaper_engine::{
    adapt::Sample,
    clock::{now, seconds},
    quality::{Monitor, PERIOD},
    report::quality::AdaptiveRate,
};
use surge_ping::{Client, Config, ICMP, PingIdentifier, PingSequence};
use tokio::task::JoinSet;
use tracing::info;

use super::{handle::Handle, mutex::lock};

const PING_EVERY: Duration = Duration::from_millis(100);
const PING_TIMEOUT: Duration = Duration::from_secs(3);

impl Handle {
    pub fn monitor(&self) -> MutexGuard<'_, Monitor> {
        lock(&self.history.monitor)
    }

    /// Those of the policy in force, even right after a change.
    pub fn adaptive_rates(&self) -> Vec<AdaptiveRate> {
        let mut monitor = self.monitor();
        monitor.follow(&self.snapshot().view);
        monitor.links.rates()
    }
}

/// On a thread of its own, so that no report makes a rate late.
pub fn keep_up(daemon: &Handle) {
    loop {
        let (mut monitor, view) = (daemon.monitor(), daemon.snapshot().view.clone());
        let events = monitor.look(&view, now());
        drop(monitor);
        for event in events {
            info!("{}", event.message);
            daemon.announce(event);
        }
        let has_work = !view.memory.measurements.pages.is_empty();
        drop(view);
        thread::sleep(if has_work { PERIOD } else { 10 * PERIOD });
    }
}

/// Pings the addresses of each `adapt_ping`, and no others.
pub async fn ping(mut daemon: Handle) {
    let (mut clients, mut under_way) = (HashMap::new(), JoinSet::new());
    for round in (0..=u16::MAX).cycle() {
        if under_way.is_empty() && daemon.monitor().links.pinged().is_empty() {
            clients.clear();
            daemon.wait_for(|it| it.view.policy.pings_any()).await;
        }
        let pinged = daemon.monitor().links.pinged();
        for (address, links) in pinged {
            let client = match clients.get(&address.is_ipv6()) {
                Some(client) => Ok(Client::clone(client)),
                None => {
                    open(address).inspect(|it| drop(clients.insert(address.is_ipv6(), it.clone())))
                }
            };
            under_way.spawn(ping_once(daemon.clone(), client, (address, links), round));
        }
        tokio::time::sleep(PING_EVERY).await;
        while under_way.try_join_next().is_some() {}
    }
}

fn open(address: IpAddr) -> Result<Client> {
    let kind = if address.is_ipv6() { ICMP::V6 } else { ICMP::V4 };
    Ok(Client::new(&Config::builder().kind(kind).build())?)
}

async fn ping_once(
    daemon: Handle,
    client: Result<Client>,
    (address, links): (IpAddr, Vec<Id>),
    round: u16,
) {
    let outcome = async {
        let client = client?;
        let mut pinger = client.pinger(address, PingIdentifier(std::process::id() as u16)).await;
        anyhow::Ok(pinger.timeout(PING_TIMEOUT).ping(PingSequence(round), &[0; 8]).await?.1)
    };
    let sample = outcome.await.map(|time| Sample::of_ping(address, time, seconds(now())));
    let sample = sample.map_err(|why| format!("its ping of {address} fails: {why:#}"));
    links
        .into_iter()
        .for_each(|link| daemon.monitor().links.note_ping(link, address, sample.clone()));
}
