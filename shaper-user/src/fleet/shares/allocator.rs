//! One node's side of the protocol. It has no clock, no broker and no kernel of its own.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use shaper_common::abi::state::Part;

use super::{
    credit::{Credit, Usage},
    message::{Limit, Message, Report, Stake, Stamp, patience},
    peers::{Census, LATE, Peers},
};

pub const STEP: Duration = Duration::from_millis(100);
/// The more nodes, the rarer each one's heartbeats, so that all together send about twenty a second.
const PERIOD_PER_NODE: Duration = Duration::from_millis(60);
const SHORTEST_PERIOD: Duration = Duration::from_millis(500);
const SILENT_PER_HEARTBEAT: usize = 8;
/// The part of a node that the others may not know of. With one such, the total is under 105%.
const NEWCOMERS_PART: f64 = 1.0 / Part::NEWCOMERS_STRETCH as f64;

/// What all nodes together may take where silent ones keep the whole rate, so that none starves.
const OVERDRAFT: f64 = 0.04;

/// A limit that this node's policy shares.
pub struct Reading {
    pub limit: Limit,
    pub direction: Arc<str>,
    pub rate: f64,
    pub usage: Usage,
}

/// This node's hold on one limit.
pub struct Holding {
    pub direction: Arc<str>,
    /// As its policy has it.
    pub written_rate: f64,
    /// What it may pass with no help from anybody.
    pub own: f64,
    pub credit: Credit,
    pub census: Census,
    claim: f64,
    /// The last claim that has come back from the broker, and so has reached the others.
    confirmed: f64,
    /// What a restart would take for its own part. The others must keep that much for it.
    on_disk: f64,
    /// The last loan of each lender, so that none counts twice.
    loans: HashMap<Arc<str>, Stamp>,
    is_listening: bool,
    since: Duration,
}

/// What a restart must not forget.
#[derive(Default, Serialize, Deserialize)]
pub struct Saved {
    pub run: u64,
    pub parts: Vec<(Limit, f64)>,
    pub peers: Vec<Arc<Report>>,
}

impl Saved {
    /// A digest of all but what changes with each heartbeat.
    pub fn essence(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.run.hash(&mut hasher);
        self.parts.iter().for_each(|(limit, own)| (limit, own.to_bits()).hash(&mut hasher));
        for (peer, stake) in
            self.peers.iter().flat_map(|peer| peer.stakes.iter().map(move |it| (peer, it)))
        {
            (&peer.node, &stake.limit, stake.rate.to_bits(), stake.claim.to_bits())
                .hash(&mut hasher);
        }
        hasher.finish()
    }
}

pub struct Allocator {
    node: Arc<str>,
    run: u64,
    peers: Peers,
    pub holdings: BTreeMap<Limit, Holding>,
    /// Those of the last run, until the first step.
    saved_parts: Vec<(Limit, f64)>,
    /// When the last heartbeat was sent that has come back, and since when they have been coming.
    echo: Option<[Duration; 2]>,
    /// The others may still hold a part for this node.
    is_known: bool,
    /// When a later daemon of the same name was last heard.
    namesake_at: Option<Duration>,
    next_census: Duration,
    next_heartbeat: Duration,
    random: fastrand::Rng,
}

impl Allocator {
    /// `run` should be larger than at any earlier start, in case the saved one is lost.
    pub fn new(node: &str, run: u64, saved: Saved, random: fastrand::Rng, now: Duration) -> Self {
        Self {
            node: node.into(),
            run: run.max(saved.run + 1),
            peers: Peers::restore(saved.peers, now),
            holdings: BTreeMap::new(),
            is_known: !saved.parts.is_empty(),
            saved_parts: saved.parts,
            echo: None,
            namesake_at: None,
            next_census: now,
            next_heartbeat: now,
            random,
        }
    }

    pub fn to_save(&self) -> Saved {
        let peers = self.peers.reports().filter(|_| self.has_business()).cloned().collect();
        Saved { run: self.run, parts: self.parts(), peers }
    }

    pub fn parts(&self) -> Vec<(Limit, f64)> {
        self.holdings.iter().map(|(limit, it)| (limit.clone(), it.own)).collect()
    }

    pub fn note_saved(&mut self, parts: &[(Limit, f64)]) {
        for (limit, own) in parts {
            self.holdings.entry(limit.clone()).and_modify(|holding| holding.on_disk = *own);
        }
    }

    pub fn has_business(&self) -> bool {
        self.is_known || !self.holdings.is_empty()
    }

    /// Whether its heartbeats get through the broker.
    pub fn is_online(&self, now: Duration) -> bool {
        self.echo.is_some_and(|[sent, _]| now - sent < self.patience())
    }

    pub fn has_namesake(&self, now: Duration) -> bool {
        self.namesake_at.is_some_and(|at| now - at < self.patience())
    }

    pub fn patience(&self) -> Duration {
        patience(self.period())
    }

    /// For when it has a new connection.
    pub fn hurry(&mut self) {
        self.next_heartbeat = Duration::ZERO;
    }

    pub fn hear(&mut self, message: &Message, now: Duration) {
        match message {
            Message::Heartbeat { report, silent } => {
                self.note(report, true, now);
                silent.iter().for_each(|report| self.note(report, false, now));
            }
            Message::Loan { node, stamp, limit, amount } => {
                let is_fresh = match *node == self.node {
                    true => stamp.run == self.run && now.abs_diff(sent_at(*stamp)) < LATE,
                    false => self.peers.is_fresh(node, limit, *stamp, now),
                };
                if let Some(holding) = self.holdings.get_mut(limit).filter(|_| is_fresh)
                    && holding.loans.get(node).is_none_or(|last| last < stamp)
                {
                    holding.loans.insert(node.clone(), *stamp);
                    holding.credit.receive(amount.min(holding.rate()));
                }
            }
            Message::Forget { node } => self.peers.forget(node, now),
        }
    }

    fn note(&mut self, report: &Arc<Report>, is_first_hand: bool, now: Duration) {
        let (Stamp { run, .. }, sent) = (report.stamp, sent_at(report.stamp));
        if report.node != self.node {
            self.peers.note(report.clone(), is_first_hand, now);
        } else if run > self.run && is_first_hand {
            self.namesake_at = Some(now);
        } else if run > self.run {
            // The others remember a run of ours that we do not, and ignore all before it.
            (self.run, self.echo) = (run + 1, None);
        } else if run == self.run && sent <= now && self.echo.is_none_or(|[last, _]| last < sent) {
            let since = self.echo.filter(|_| self.is_online(now)).map_or(now, |[_, since]| since);
            (self.echo, self.is_known) = (Some([sent, since]), !report.stakes.is_empty());
            for (limit, holding) in &mut self.holdings {
                holding.confirmed = report.stake_in(limit).map_or(0.0, |stake| stake.claim);
            }
        }
    }

    /// Call this once every [`STEP`], then send what it gives and put the holdings in force.
    pub fn step(&mut self, readings: &[Reading], now: Duration) -> Vec<Message> {
        self.follow_policy(readings, now);
        let (stamp, mut messages) = (self.stamp(now), Vec::new());
        let may_lend = self.is_online(now) && !self.has_namesake(now);
        for Reading { limit, usage, .. } in readings {
            let Some(holding) = self.holdings.get_mut(limit) else { continue };
            let amount = holding.credit.step(*usage, holding.own, holding.rate());
            // Crumbs are not worth a message.
            if may_lend
                && holding.census.nodes > 0
                && amount > holding.own * STEP.as_secs_f64() / 100.0
            {
                messages.push(Message::Loan {
                    node: self.node.clone(),
                    stamp,
                    limit: limit.clone(),
                    amount,
                });
            }
        }
        if now >= self.next_census {
            self.divide(now);
            self.next_census = now + self.period() / 20;
        }
        if now >= self.next_heartbeat && self.has_business() {
            messages.push(self.heartbeat(now));
        }
        messages
    }

    fn follow_policy(&mut self, readings: &[Reading], now: Duration) {
        let before = self.holdings.len();
        self.holdings.retain(|limit, _| readings.iter().any(|it| it.limit == *limit));
        let mut has_news = self.holdings.len() != before;
        for Reading { limit, direction, rate, .. } in readings {
            let holding = self.holdings.entry(limit.clone()).or_insert_with(|| {
                has_news = true;
                let saved = self.saved_parts.iter().find(|(saved, _)| saved == limit);
                self.next_census = now;
                Holding::new(*rate, saved.map_or(rate * NEWCOMERS_PART, |(_, own)| *own), now)
            });
            if holding.written_rate != *rate {
                holding.change_rate(*rate);
                self.next_census = now;
            }
            holding.direction = direction.clone();
        }
        self.saved_parts.clear();
        if has_news {
            self.hurry();
        }
    }

    /// Gives up at once what is no longer its own. It takes more only after it has listened for long
    /// enough to know every node, and the others have heard its claim.
    fn divide(&mut self, now: Duration) {
        let (patience, has_namesake) = (self.patience(), self.has_namesake(now));
        let online_since =
            self.echo.filter(|_| self.is_online(now) && !has_namesake).map(|[_, since]| since);
        for (limit, holding) in &mut self.holdings {
            holding.census = self.peers.census(limit, holding.written_rate, now);
            let (census, rate) = (&holding.census, holding.rate());
            let equal_part = rate / (census.nodes + 1) as f64;
            let least = equal_part.min(rate * NEWCOMERS_PART);
            let left = (rate - census.reserved) / (census.active + 1) as f64;
            let overdraft = rate * OVERDRAFT / (census.nodes + 1 - census.silent.len()) as f64;
            let room = if has_namesake { least } else { left.max(least.min(overdraft)) };

            let has_listened = online_since.is_some_and(|since| {
                !holding.is_listening
                    || (now - since.max(holding.since) >= patience
                        && census.most_known <= census.nodes + 1)
            });
            if has_listened && holding.is_listening {
                self.next_heartbeat = now;
            }
            holding.is_listening = !has_listened;
            holding.claim =
                room.min(holding.own.max(if has_listened { equal_part } else { least }));
            holding.own = holding.claim.min(holding.own.max(holding.confirmed));
        }
    }

    fn heartbeat(&mut self, now: Duration) -> Message {
        let period = self.period();
        self.next_heartbeat = now + period.mul_f64(0.5 + self.random.f64() / 2.0) - STEP;
        self.is_known |= !self.holdings.is_empty();
        let stakes = self.holdings.iter().map(|(limit, it)| Stake {
            limit: limit.clone(),
            direction: it.direction.clone(),
            rate: it.written_rate,
            claim: it.claim.max(it.on_disk).min(it.written_rate),
            is_listening: it.is_listening,
            nodes: it.census.nodes + 1,
            demand: it.credit.demand,
            part: it.part(),
        });
        let (node, stamp, period_ms) =
            (self.node.clone(), self.stamp(now), period.as_millis() as u32);
        let report = Arc::new(Report { node, stamp, period_ms, stakes: stakes.collect() });
        let silent = self.random.choose_multiple(self.peers.silent(now), SILENT_PER_HEARTBEAT);
        Message::Heartbeat { report, silent }
    }

    fn period(&self) -> Duration {
        let others = self.holdings.values().map(|it| it.census.nodes).max().unwrap_or(0);
        SHORTEST_PERIOD.max(PERIOD_PER_NODE * (others as u32 + 1))
    }

    fn stamp(&self, now: Duration) -> Stamp {
        Stamp { run: self.run, ms: now.as_millis() as u64 }
    }
}

fn sent_at(stamp: Stamp) -> Duration {
    Duration::from_millis(stamp.ms)
}

impl Holding {
    fn new(written_rate: f64, own: f64, now: Duration) -> Self {
        Self {
            direction: "".into(),
            written_rate,
            own,
            credit: Credit::default(),
            census: Census::default(),
            claim: own,
            confirmed: 0.0,
            on_disk: own,
            loans: HashMap::default(),
            is_listening: true,
            since: now,
        }
    }

    /// The lowest that any node's policy has.
    pub fn rate(&self) -> f64 {
        self.census.lowest_rate(self.written_rate)
    }

    /// Keeps its share of the rate, but takes no more than the others have kept for it.
    fn change_rate(&mut self, written_rate: f64) {
        let share = self.own / self.rate();
        self.written_rate = written_rate;
        self.own = (share * self.rate()).min(self.own.max(self.confirmed));
    }

    pub fn part(&self) -> f64 {
        self.own + self.credit.borrowed
    }
}
