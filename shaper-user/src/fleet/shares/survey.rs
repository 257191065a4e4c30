//! The operator's view of the shared pools, from listening to the nodes' heartbeats.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, anyhow, ensure};
use futures_util::TryStreamExt;
use serde::Serialize;
use shaper_engine::{clock::uptime, report::pools::Speed};
use shaper_policy::model::fleet::Topic;
use tokio::time::{Instant, timeout_at};

use super::{
    message::{Limit, Message, Stake},
    peers::Peers,
    session::publish,
};
use crate::fleet::broker::{Broker, Line, SHARES, cause};

#[derive(Serialize)]
pub struct Survey {
    /// One for each side.
    pub pools: Vec<SurveyedPool>,
    /// Every node that any of them knows of is listed.
    pub complete: bool,
}

#[derive(Serialize)]
pub struct SurveyedPool {
    pub name: String,
    pub direction: String,
    /// The lowest in any node's policy.
    pub rate: Speed,
    pub demand: Speed,
    pub nodes: Vec<SurveyedNode>,
}

#[derive(Serialize)]
pub struct SurveyedNode {
    pub node: String,
    /// In its policy.
    pub rate: Speed,
    pub demand: Speed,
    pub part: Speed,
    /// The others do not hear it. Its demand is the last that they have heard.
    pub stale: bool,
}

impl Survey {
    /// Listens until each node has had its turn and `expect` have spoken, or the time is up.
    pub async fn take(broker: &Broker, expect: usize, timeout: Duration) -> Result<Self> {
        with_line(broker, async |line| listen(line, expect, timeout).await).await
    }

    pub fn heard(&self) -> usize {
        let nodes = self.pools.iter().flat_map(|pool| &pool.nodes).filter(|it| !it.stale);
        foldhash::HashSet::from_iter(nodes.map(|it| &it.node)).len()
    }

    fn of(peers: &Peers) -> Self {
        let mut limits = BTreeMap::<_, Vec<_>>::new();
        for report in peers.reports() {
            report.stakes.iter().for_each(|stake| {
                limits.entry(&stake.limit).or_default().push((&*report.node, stake))
            });
        }
        // An operator has no rate of its own.
        let census_of = |limit: &&Limit| peers.census(limit, f64::INFINITY, uptime());
        let censuses = Vec::from_iter(limits.keys().map(census_of));
        let pools = limits.iter().zip(&censuses).map(|((limit, stakes), census)| {
            SurveyedPool::of(limit, stakes, |node| census.silent.iter().any(|it| **it == *node))
        });
        Self {
            pools: pools.collect(),
            complete: censuses.iter().all(|it| it.nodes >= it.most_known),
        }
    }
}

impl SurveyedPool {
    fn of(limit: &Limit, stakes: &[(&str, &Stake)], is_silent: impl Fn(&str) -> bool) -> Self {
        let nodes = stakes.iter().map(|(node, stake)| SurveyedNode {
            node: (*node).into(),
            rate: limit.speed(stake.rate),
            demand: limit.speed(stake.demand),
            part: limit.speed(if is_silent(node) { stake.claim } else { stake.part }),
            stale: is_silent(node),
        });
        Self {
            name: limit.pool.to_string(),
            direction: stakes[0].1.direction.to_string(),
            rate: limit.speed(stakes.iter().map(|it| it.1.rate).fold(f64::INFINITY, f64::min)),
            demand: limit.speed(stakes.iter().map(|it| it.1.demand).sum()),
            nodes: nodes.collect(),
        }
    }
}

/// Tells the nodes that one has gone for good, once it is plain that it is silent.
pub async fn forget(broker: &Broker, node: &str, timeout: Duration) -> Result<()> {
    with_line(broker, async |line| {
        let survey = listen(line, 1, timeout).await?;
        let found = survey.pools.iter().flat_map(|pool| &pool.nodes).find(|it| it.node == node);
        ensure!(
            found.is_some(),
            "no node has told of `{node}`; `shaper fleet tree` lists those that share a pool"
        );
        ensure!(
            found.is_some_and(|it| it.stale),
            "`{node}` is running: stop its daemon, which frees its parts"
        );
        line.channel.confirm_select(<_>::default()).await?;
        publish(line, &Message::Forget { node: node.into() }).await?;
        let confirmed = tokio::time::timeout(timeout, line.channel.wait_for_confirms()).await;
        Ok(confirmed.map_err(|_| anyhow!("the broker has not taken it in time"))?.map(drop)?)
    })
    .await
}

async fn with_line<T>(broker: &Broker, work: impl AsyncFnOnce(&Line) -> Result<T>) -> Result<T> {
    let line = broker.open(SHARES, "operator").await?;
    let result = work(&line).await;
    line.close().await;
    result.map_err(|error| anyhow!(cause(&error)))
}

async fn listen(line: &Line, expect: usize, timeout: Duration) -> Result<Survey> {
    const LOOK_EVERY: Duration = Duration::from_millis(100);
    let mut deliveries =
        line.consume_unacknowledged(line.queue(None, &[&Topic::any()]).await?).await?;
    let (start, mut peers, mut period) = (Instant::now(), Peers::default(), Duration::ZERO);
    loop {
        let look_at = Instant::now() + LOOK_EVERY;
        while let Ok(delivery) = timeout_at(look_at, deliveries.try_next()).await {
            let delivery =
                delivery?.ok_or_else(|| anyhow!("the broker has closed the connection"))?;
            if let Ok(Message::Heartbeat { report, silent }) = Message::read(&delivery.data) {
                period = period.max(Duration::from_millis(report.period_ms.into()));
                peers.note(report, true, uptime());
                silent.into_iter().for_each(|report| peers.note(report, false, uptime()));
            }
        }
        let survey = Survey::of(&peers);
        let is_done = start.elapsed() > period && survey.complete && survey.heard() >= expect;
        if is_done || start.elapsed() >= timeout {
            return Ok(survey);
        }
    }
}
