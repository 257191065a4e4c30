//! What the nodes of a shared pool tell each other. Rates and amounts are in bytes, or in packets.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use shaper_common::abi::side::Side;
use shaper_engine::report::pools::Speed;
use shaper_policy::syntax::quantity::Unit;

const VERSION: u32 = 1;
/// Far beyond what one broker can carry.
const MOST_NODES: usize = 50_000;
const LONGEST_PERIOD_MS: u32 = 3_600_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Message {
    /// To all nodes. It passes on the last reports of a few that have gone silent.
    Heartbeat { report: Arc<Report>, silent: Vec<Arc<Report>> },
    /// To any one node that wants more: what the sender was allowed, and has not used.
    Loan { node: Arc<str>, stamp: Stamp, limit: Limit, amount: f64 },
    /// From an operator: this node has gone for good.
    Forget { node: Arc<str> },
}

/// One side of a pool.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Limit {
    pub pool: Arc<str>,
    #[serde(serialize_with = "side_to_number", deserialize_with = "side_from_number")]
    pub side: Side,
    pub in_packets: bool,
}

fn side_to_number<S: Serializer>(side: &Side, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_u32(*side as u32)
}

fn side_from_number<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Side, D::Error> {
    let side = Side::BOTH.get(usize::deserialize(deserializer)?);
    side.copied().ok_or_else(|| serde::de::Error::custom("a side is 0 or 1"))
}

/// Orders the messages of one node. Those of different nodes are never compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Stamp {
    /// Grows with each start of its daemon.
    pub run: u64,
    /// By a clock that nobody can set.
    pub ms: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub node: Arc<str>,
    pub stamp: Stamp,
    /// The next heartbeat comes within this time.
    pub period_ms: u32,
    /// There are none for a node that has left.
    pub stakes: Vec<Stake>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stake {
    pub limit: Limit,
    pub direction: Arc<str>,
    /// As its policy has it.
    pub rate: f64,
    /// The most that it takes without borrowing, whatever happens to it.
    pub claim: f64,
    /// It has just come or returned, and claims no more until it has heard from all.
    pub is_listening: bool,
    /// How many nodes it knows to share the limit, itself included.
    pub nodes: usize,
    pub demand: f64,
    pub part: f64,
}

#[derive(Serialize, Deserialize)]
struct Versioned<M> {
    version: u32,
    #[serde(flatten)]
    message: M,
}

impl Message {
    pub fn to_json(&self) -> serde_json::Result<Vec<u8>> {
        serde_json::to_vec(&Versioned { version: VERSION, message: self })
    }

    pub fn read(json: &[u8]) -> Result<Self> {
        let Versioned { version, message } = serde_json::from_slice(json)?;
        ensure!(version == VERSION, "it has version {version}, and this node knows {VERSION}");
        let is_sound = match &message {
            Self::Heartbeat { report, silent } => {
                silent.iter().chain([report]).all(|it| it.is_sound())
            }
            Self::Loan { amount, stamp, .. } => *amount > 0.0 && stamp.is_sound(),
            Self::Forget { .. } => true,
        };
        ensure!(is_sound, "one of its numbers is out of range");
        Ok(message)
    }
}

impl Limit {
    pub fn speed(&self, per_second: f64) -> Speed {
        Speed::new(per_second, if self.in_packets { Unit::Packets } else { Unit::Bits })
    }
}

impl Stamp {
    fn is_sound(self) -> bool {
        self.run.max(self.ms) < 1 << 53
    }
}

impl Report {
    fn is_sound(&self) -> bool {
        let is_sound = |it: &Stake| {
            it.nodes <= MOST_NODES
                && it.rate > 0.0
                && (0.0..=it.rate).contains(&it.claim)
                && it.demand.min(it.part) >= 0.0
        };
        self.stamp.is_sound()
            && self.period_ms <= LONGEST_PERIOD_MS
            && self.stakes.iter().all(is_sound)
    }

    pub fn stake_in(&self, limit: &Limit) -> Option<&Stake> {
        self.stakes.iter().find(|stake| stake.limit == *limit)
    }

    pub fn patience(&self) -> Duration {
        patience(Duration::from_millis(self.period_ms.into()))
    }
}

/// A node counts as silent after this long, in which one heartbeat may have been lost.
pub fn patience(period: Duration) -> Duration {
    2 * period + Duration::from_secs(1)
}
