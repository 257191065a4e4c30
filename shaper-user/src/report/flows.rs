//! The heaviest buckets, wherever they are kept.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use foldhash::HashMap;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};
use shaper_common::{
    bucket::{Bucket, Limits, TICKS_PER_SECOND, Ticks},
    decide::Side,
    image::{Entry, Plan},
    key::{Address, Field, Key, family},
};

use super::Count;
use crate::{
    datapath::view::{View, interface_id},
    policy::{
        Party,
        changes::plain,
        problems::Problems,
        values::{Net, Per, Proto},
    },
};

/// A flow whose bucket has been empty for longer comes after all others.
const RECENT: Ticks = 10 * TICKS_PER_SECOND;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Flows {
    pub flows: Vec<Flow>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Flow {
    pub rule: String,
    pub direction: String,
    pub key: FlowKey,
    /// A share of the capacity.
    pub level: f64,
    pub passed: Count,
    pub dropped: Count,
    /// Under a rule that observes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub would_drop: Option<Count>,
}

/// What the packets of a bucket have in common. It is empty for a rule's only bucket.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowKey(pub Map<String, Json>);

impl FlowKey {
    pub fn new(view: &View, party: Party, key: &Key) -> Self {
        let scope = &party.treatment.scope;
        let net = |[high, low]: Address| {
            let (address, prefix) = match key.get(Field::FAMILY) {
                family::V4 => {
                    (IpAddr::from(Ipv4Addr::from_bits((high >> 32) as u32)), scope.prefix4)
                }
                family::V6 => (
                    Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(low)).into(),
                    scope.prefix6,
                ),
                _ => return None,
            };
            Some(Net(IpNet::new(address, prefix as u8).ok()?.trunc()).to_string().into())
        };
        let value = |part| match part {
            Per::Src => net(key.src),
            Per::Dst => net(key.dst),
            Per::Sport => key.optional(Field::SPORT).map(Json::from),
            Per::Dport => key.optional(Field::DPORT).map(Json::from),
            Per::Vlan => key.optional(Field::VLAN).map(Json::from),
            Per::Proto => {
                key.optional(Field::PROTO).map(|number| Proto(number as u8).to_string().into())
            }
            Per::Interface => {
                let mut names = view.interfaces.iter().map(|(_, name)| name.as_str());
                names
                    .find(|name| u64::from(interface_id(name)) == key.get(Field::INTERFACE))
                    .map(Json::from)
            }
            Per::Flow | Per::All => None,
        };
        Self(
            scope.parts.iter().filter_map(|part| Some((part.to_string(), value(*part)?))).collect(),
        )
    }
}

impl fmt::Display for FlowKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let endpoint = |address: &str, port: &str| {
            let address = self.0.get(address)?.as_str()?;
            Some(match self.0.get(port) {
                Some(port) if address.contains(':') => format!("[{address}]:{port}"),
                Some(port) => format!("{address}:{port}"),
                None => address.into(),
            })
        };
        let ends = endpoint("src", "sport").zip(endpoint("dst", "dport"));
        let is_shown =
            |part: &str| ends.is_some() && ["src", "dst", "sport", "dport"].contains(&part);
        let rest =
            self.0.iter().filter(|(part, _)| !is_shown(part)).map(|(part, value)| {
                match part.as_str() {
                    "proto" => plain(value),
                    _ => format!("{part} {}", plain(value)),
                }
            });
        let words =
            Vec::from_iter(ends.iter().map(|(src, dst)| format!("{src} → {dst}")).chain(rest));
        f.pad(&if words.is_empty() { "all".into() } else { words.join(" ") })
    }
}

/// The fuller of a bucket's two levels. The last packet admitted may overfill it, which is not shown.
pub fn fill(bucket: &Bucket, limits: &Limits, now: Ticks) -> f64 {
    let shares = bucket.levels(limits, now).into_iter().zip([limits.rate, limits.ceiling]);
    let fullest =
        shares.map(|(level, limit)| level as f64 / limit.capacity as f64).fold(0.0, f64::max);
    (fullest.min(1.0) * 1e4).round() / 1e4
}

/// A bucket, with all that it takes to say whose it is.
#[derive(Clone, Copy)]
pub struct Owned<'a> {
    pub party: Party<'a>,
    pub side: usize,
    pub key: Key,
    pub bucket: &'a Bucket,
}

impl Flow {
    fn new(view: &View, Owned { party, side, key, bucket }: Owned, now: Ticks) -> Self {
        let level = fill(bucket, &party.treatment.plans[side].limits, now);
        Self::counted(
            party,
            side,
            FlowKey::new(view, party, &key),
            level,
            [&bucket.passed, &bucket.dropped].map(Count::from),
        )
    }

    /// From what its bucket has admitted and refused.
    pub fn counted(
        party: Party,
        side: usize,
        key: FlowKey,
        level: f64,
        [mut passed, mut dropped]: [Count; 2],
    ) -> Self {
        let would_drop = party.treatment.observe.then(|| std::mem::take(&mut dropped));
        passed += would_drop.unwrap_or_default();
        Self {
            rule: party.name.into(),
            direction: party.side_name(side).into(),
            key,
            level,
            passed,
            dropped,
            would_drop,
        }
    }
}

/// Finds the rules that slots of the flow table belong to.
pub struct Owners<'a> {
    view: &'a View,
    by_label: HashMap<u64, Vec<(Party<'a>, Entry)>>,
}

impl<'a> Owners<'a> {
    pub fn new(view: &'a View, wanted: impl Fn(Party) -> bool) -> Self {
        let mut by_label = HashMap::<_, Vec<_>>::default();
        for (party, entry) in view.parties().take(view.policy.rules.len()).filter(|it| wanted(it.0))
        {
            by_label.entry(entry.id & Field::OWNER.all_ones()).or_default().push((party, entry));
        }
        Self { view, by_label }
    }

    /// A label counts only if it hashes to the tag: it may be torn, or from an earlier policy.
    pub fn identify(&self, key: Key, tag: u64, bucket: &'a Bucket) -> Option<Owned<'a>> {
        let (image, header) = (self.view.image(), self.view.header());
        self.by_label.get(&key.get(Field::OWNER))?.iter().find_map(|(party, entry)| {
            let is_its =
                |side: Side| side.plan.has(Plan::PER_FLOW) && side.tag(header, &key).0 == tag;
            let side = party
                .sides()
                .find(|side| Side::new(&image, header, entry, *side as u32).is_some_and(is_its))?;
            Some(Owned { party: *party, side, key, bucket })
        })
    }
}

impl Flows {
    /// By bytes offered, with flows that have gone quiet last.
    pub fn read(view: &View, top: usize, only: Option<&str>, now: Ticks) -> Result<Self, Problems> {
        let only = only.map(|name| view.policy.party(name)).transpose()?;
        let wanted = |party: Party| only.is_none_or(|only| only.id == party.id);
        let mut heaviest = Heaviest { top, now, weights: BinaryHeap::new(), buckets: Vec::new() };

        let owners = Owners::new(view, wanted);
        for (bucket, label) in
            view.memory.sets.iter().flat_map(|set| set.buckets.iter().zip(&set.labels))
        {
            heaviest.offer(bucket, || owners.identify(label.get(), bucket.tag.get(), bucket));
        }
        for (party, entry) in view.parties().filter(|(party, _)| wanted(*party)) {
            let has_own =
                party.treatment.buckets.is_some() && party.treatment.scope.parts.is_empty();
            for side in party.sides().filter(|_| has_own) {
                let bucket = view.own_bucket(party, entry, side);
                heaviest.offer(bucket, || Some(Owned { party, side, key: Key::default(), bucket }));
            }
        }
        let Heaviest { weights, buckets, .. } = heaviest;
        let flows = weights
            .into_sorted_vec()
            .into_iter()
            .map(|Reverse((_, index))| Flow::new(view, buckets[index], now));
        Ok(Self { flows: flows.collect() })
    }
}

struct Heaviest<'a> {
    top: usize,
    now: Ticks,
    /// The lightest is on top, with its place in `buckets`.
    weights: BinaryHeap<Reverse<((bool, u64), usize)>>,
    buckets: Vec<Owned<'a>>,
}

impl<'a> Heaviest<'a> {
    /// Most buckets are too light, and nobody needs to find out whose they are.
    fn offer(&mut self, bucket: &Bucket, identify: impl FnOnce() -> Option<Owned<'a>>) {
        let bytes = bucket.passed.bytes.get().wrapping_add(bucket.dropped.bytes.get());
        let weight = (bucket.drained_at() + RECENT > self.now, bytes);
        let has_room = self.weights.len() < self.top;
        let outweighs =
            || self.weights.peek().is_some_and(|Reverse((lightest, _))| weight > *lightest);
        let Some(owned) = (bytes != 0 && (has_room || outweighs())).then(identify).flatten() else {
            return;
        };
        let mut index = self.buckets.len();
        if has_room {
            self.buckets.push(owned);
        } else if let Some(Reverse((_, lightest))) = self.weights.pop() {
            (index, self.buckets[lightest]) = (lightest, owned);
        }
        self.weights.push(Reverse((weight, index)));
    }
}
