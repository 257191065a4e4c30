//! Runs the allocator between the kernel, the broker and the disk, none of which can hold it up.

use std::{
    cell::RefCell,
    convert::Infallible,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::{Context, Result};
use jiff::Timestamp;
use shaper_engine::{
    clock,
    clock::uptime,
    report::status::{SharedPool, Stored},
};
use shaper_policy::{model::pool::Pool, syntax::problems::first_few};
use tokio::{
    sync::oneshot,
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tracing::{error, warn};

use super::{
    allocator::{Allocator, Holding, STEP},
    message::Limit,
    meter::Meter,
    session::{self, Outbox},
};
use crate::{daemon::handle::Snapshot, fleet::node::Node, state::share_store::ShareStore};

const SAVE_EVERY: Duration = Duration::from_millis(500);
const LONGEST_FAREWELL: Duration = Duration::from_secs(1);

struct Driver<'a> {
    node: &'a Node,
    store: Arc<ShareStore>,
    allocator: RefCell<Allocator>,
    outbox: Outbox,
}

pub async fn run(
    node: &Node,
    store: Arc<ShareStore>,
    mut stopped: oneshot::Receiver<()>,
) -> Result<()> {
    let (name, run) =
        (node.settings.node.to_string(), Timestamp::now().as_millisecond().max(0) as u64);
    // A node that cannot read its parts joins again as a newcomer.
    let saved = node.daemon.unrestored.track(Stored::Shares, store.load(&name)).unwrap_or_default();
    let allocator = Allocator::new(&name, run, saved, fastrand::Rng::new(), uptime());
    let driver = Driver { node, store, allocator: allocator.into(), outbox: Outbox::new(2) };
    // A node that shares no pool does not connect for shares, and so needs no rights to them.
    tokio::select! {
        () = driver.wait_for_business() => {}
        _ = &mut stopped => return Ok(()),
    }
    let health = node.health("shares", |it| it.shares.get_or_insert_default());
    let session = health.keep_up(async |node, health| {
        session::run(node, health, &driver.allocator, &driver.outbox).await
    });
    let life = async {
        tokio::select! {
            never = driver.keep_stepping() => match never {},
            never = driver.keep_saving() => match never {},
            _ = stopped => {}
        }
        if node.daemon.is_leaving.load(Ordering::Relaxed)
            && driver.allocator.borrow().is_online(uptime())
        {
            timeout(LONGEST_FAREWELL, driver.leave()).await.ok();
        }
    };
    tokio::select! {
        never = session => match never {},
        () = life => driver.save().await,
    }
}

impl Driver<'_> {
    async fn wait_for_business(&self) {
        if !self.allocator.borrow().has_business() {
            let shares = |it: &Snapshot| it.view.policy.pools.iter().any(Pool::is_shared);
            self.node.daemon.clone().wait_for(shares).await;
        }
    }

    async fn keep_stepping(&self) -> Infallible {
        let mut meter = Meter::default();
        loop {
            self.step(&mut meter);
            sleep(STEP).await;
            self.wait_for_business().await;
        }
    }

    fn step(&self, meter: &mut Meter) {
        let (mut allocator, now) = (self.allocator.borrow_mut(), uptime());
        let readings = meter.read(&self.node.daemon.snapshot().view, clock::now());
        let messages = allocator.step(&readings, now);
        meter.enforce(&allocator.holdings, clock::now());
        self.outbox.send(messages).ok();

        let describe = |(limit, holding)| status_of(limit, holding, &allocator, now);
        let pools = Vec::from_iter(allocator.holdings.iter().map(describe));
        self.node.report(|status| {
            for SharedPool { name, warnings, .. } in &pools {
                let is_new =
                    |it: &&String| !status.shared_pools.iter().any(|old| old.warnings.contains(it));
                warnings
                    .iter()
                    .filter(is_new)
                    .for_each(|warning| warn!("pool `{name}`: {warning}"));
            }
            status.shared_pools = pools;
        });
    }

    async fn leave(&self) {
        while self.allocator.borrow().has_business() {
            self.outbox.send(self.allocator.borrow_mut().step(&[], uptime())).ok();
            sleep(STEP / 10).await;
        }
    }

    async fn keep_saving(&self) -> Infallible {
        let mut on_disk = None;
        loop {
            sleep(SAVE_EVERY).await;
            let essence = Some(self.allocator.borrow().to_save().essence());
            if essence == on_disk {
                continue;
            }
            let failure = self.save().await.err().map(|error| format!("{error:#}"));
            on_disk = essence.filter(|_| failure.is_none());
            self.node.report(|status| {
                if status.save_error.is_none() {
                    failure.iter().for_each(|failure| error!("{failure}"));
                }
                status.save_error = failure;
            });
        }
    }

    async fn save(&self) -> Result<()> {
        let (store, saved) = (self.store.clone(), self.allocator.borrow().to_save());
        let name = self.node.settings.node.to_string();
        let written =
            spawn_blocking(move || store.save(&name, &saved).map(|()| saved.parts)).await?;
        let parts = written.context("cannot save the parts of shared pools")?;
        self.node.daemon.unrestored.note(Stored::Shares, None);
        self.allocator.borrow_mut().note_saved(&parts);
        Ok(())
    }
}

fn status_of(limit: &Limit, holding: &Holding, allocator: &Allocator, now: Duration) -> SharedPool {
    let (census, own, stale) = (&holding.census, holding.written_rate, !allocator.is_online(now));
    let other = census.extremes.iter().flatten().find(|(rate, _)| *rate != own);
    let silent = first_few(census.silent.iter(), 8, |it| it.to_string()).filter(|_| !stale);
    let warnings = [
        other.map(|(rate, node)| {
            let [theirs, own, lowest] = [*rate, own, holding.rate()].map(|it| limit.speed(it));
            format!("the nodes disagree: {node} has {theirs} and this one {own}; the lowest, {lowest}, holds")
        }),
        census.in_other_unit.as_ref().map(|node| {
            format!("the nodes disagree whether it counts bits or packets, so {node} has a limit of its own")
        }),
        silent.map(|nodes| {
            format!("the parts of {nodes} are stale, and are kept for them; if one is gone for good, `shaper fleet forget` frees it")
        }),
        allocator.has_namesake(now).then(|| "another node has this one's name, and its part".into()),
    ];
    SharedPool {
        name: limit.pool.to_string(),
        direction: holding.direction.to_string(),
        rate: limit.speed(holding.rate()),
        demand: limit.speed(holding.credit.demand),
        part: limit.speed(holding.part()),
        nodes: census.nodes + 1,
        stale,
        silent: census.silent.iter().map(ToString::to_string).collect(),
        warnings: warnings.into_iter().flatten().collect(),
    }
}
