//! The heaviest buckets, wherever they are kept.

use std::{cmp::Reverse, collections::BinaryHeap};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use shaper_common::{
    abi::{
        bucket::{Bucket, Limits},
        compiled_policy::{CompiledAction, CompiledEntry},
        flows::Label,
        key::{Field, Key},
        side::Side,
        time::{TICKS_PER_SECOND, Ticks},
    },
    classify::Matched,
};
use shaper_policy::{
    PolicyEntry,
    syntax::{problems::Problems, values::Net},
};

use super::{Count, key::FlowKey};
use crate::{memory::region::Words, view::View};

/// A flow whose bucket has been empty for longer comes after all others.
pub const RECENT: Ticks = 10 * TICKS_PER_SECOND;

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

/// The fuller of a bucket's two levels, as its next packet would find them. The last packet admitted
/// may overfill it, which is not shown.
pub fn fill(bucket: &Bucket, limits: &Limits, revised_at: Ticks, now: Ticks) -> f64 {
    let bucket = bucket.duplicate();
    // Nobody else has this copy, so there is no CPU to wait for.
    bucket.adopt(limits, revised_at, now, || {});
    let levels = [(&bucket.empty_at, limits.rate), (&bucket.second, limits.ceiling)].into_iter();
    let fullest = levels
        .filter(|(_, limit)| limit.capacity != 0)
        .map(|(empty_at, limit)| empty_at.get().saturating_sub(now) as f64 / limit.capacity as f64)
        .fold(0.0, f64::max);
    (fullest.min(1.0) * 1e4).round() / 1e4
}

/// The same under whichever of its rule's rates the bucket was last charged at.
pub fn fill_of(view: &View, entry: PolicyEntry, side: Side, bucket: &Bucket, now: Ticks) -> f64 {
    let all = || entry.config.sizes(side).map(|(_, limits)| limits);
    if let Some(limits) = all().find(|limits| bucket.is_under(limits)) {
        return fill(bucket, &limits, now, now);
    }
    let revised_at =
        view.entry(entry.id).map_or(now, |(_, it)| view.state(it, side).ownership.revised_at.get());
    all().next().map_or(0.0, |limits| fill(bucket, &limits, revised_at, now))
}

/// A bucket, with all that it takes to say whose it is.
#[derive(Clone, Copy)]
pub struct Owned<'a> {
    pub entry: PolicyEntry<'a>,
    pub side: Side,
    pub key: Key,
    pub bucket: &'a Bucket,
    pub dropped: Count,
}

impl Owned<'_> {
    fn may_be_of(&self, view: &View, Net(net): Net) -> bool {
        let FlowKey(key) = FlowKey::new(view, self.entry, &self.key);
        let ends = ["src", "dst"].map(|end| Net::parse(key.get(end)?.as_str()?));
        ends.iter().all(Option::is_none)
            || ends.iter().flatten().any(|Net(end)| end.contains(&net) || net.contains(end))
    }
}

impl Flow {
    fn new(view: &View, Owned { entry, side, key, bucket, dropped }: Owned, now: Ticks) -> Self {
        let level = fill_of(view, entry, side, bucket, now);
        Self::counted(view, entry, side, &key, level, [view.passed(bucket), dropped])
    }

    /// From what its bucket has admitted and refused.
    pub fn counted(
        view: &View,
        entry: PolicyEntry,
        side: Side,
        key: &Key,
        level: f64,
        [mut passed, mut dropped]: [Count; 2],
    ) -> Self {
        let would_drop = entry.config.observe.then(|| std::mem::take(&mut dropped));
        passed += would_drop.unwrap_or_default();
        Self {
            rule: entry.name.into(),
            direction: entry.side_name(side).into(),
            key: FlowKey::new(view, entry, key),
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
    by_label: HashMap<u64, Vec<(PolicyEntry<'a>, CompiledEntry)>>,
}

impl<'a> Owners<'a> {
    pub fn new(view: &'a View, wanted: impl Fn(PolicyEntry) -> bool) -> Self {
        let mut by_label = HashMap::<_, Vec<_>>::default();
        for (entry, compiled) in view.entries().filter(|it| it.0.id.is_rule() && wanted(it.0)) {
            by_label
                .entry(compiled.id & Field::OWNER.all_ones())
                .or_default()
                .push((entry, compiled));
        }
        Self { view, by_label }
    }

    /// Finds the owner of a slot. Its label must hash to its tag, since it may be half written or
    /// left from an earlier policy.
    pub fn identify(&self, bucket: &'a Bucket, label: &Label) -> Option<Owned<'a>> {
        let (key, tag) = (label.get(), bucket.tag.get());
        let (blocks, header) = (self.view.compiled(), self.view.header());
        self.by_label.get(&key.get(Field::OWNER))?.iter().find_map(|(entry, compiled)| {
            let is_its = |side: Matched| {
                side.action.has(CompiledAction::PER_FLOW) && side.tag(header, &key).0 == tag
            };
            let side = entry
                .sides()
                .find(|side| Matched::new(&blocks, header, compiled, *side).is_some_and(is_its))?;
            let dropped = self.view.drops(*entry, *compiled, side, bucket);
            Some(Owned { entry: *entry, side, key, bucket, dropped })
        })
    }
}

impl Flows {
    /// By bytes offered, with flows that have gone quiet last.
    pub fn read(view: &View, top: usize, only: Option<&str>, now: Ticks) -> Result<Self, Problems> {
        let only = only.map(|name| view.policy.entry(name)).transpose()?;
        Ok(Self::of(view, top, |entry| only.is_none_or(|only| only.id == entry.id), None, now))
    }

    /// With `near`, it leaves out the keys whose addresses all lie elsewhere.
    pub fn of(
        view: &View,
        top: usize,
        wanted: impl Fn(PolicyEntry) -> bool,
        near: Option<Net>,
        now: Ticks,
    ) -> Self {
        if top == 0 {
            return Self::default();
        }
        let mut heaviest = Heaviest { top, now, weights: BinaryHeap::new(), buckets: Vec::new() };

        let owners = Owners::new(view, &wanted);
        for (bucket, label) in view.flow_slots() {
            let dropped = view.drops_in_table(bucket);
            heaviest.offer(bucket, dropped.bytes, || {
                let owned = owners.identify(bucket, label)?;
                near.is_none_or(|net| owned.may_be_of(view, net)).then_some(owned)
            });
        }
        for (entry, compiled) in view.entries().filter(|(entry, _)| wanted(*entry)) {
            let has_own = entry.config.sizes(Side::In).next().is_some()
                && entry.config.scope.parts.is_empty();
            for side in entry.sides().filter(|_| has_own) {
                let bucket = &view.state(compiled, side).bucket;
                let dropped = view.drops(entry, compiled, side, bucket);
                heaviest.offer(bucket, dropped.bytes, || {
                    Some(Owned { entry, side, key: Key::default(), bucket, dropped })
                });
            }
        }
        let Heaviest { weights, buckets, .. } = heaviest;
        let flows = weights
            .into_sorted_vec()
            .into_iter()
            .map(|Reverse((_, index))| Flow::new(view, buckets[index], now));
        Self { flows: flows.collect() }
    }
}

struct Heaviest<'a> {
    top: usize,
    now: Ticks,
    /// A min-heap of weights, each with its index in `buckets`.
    weights: BinaryHeap<Reverse<((bool, u64), usize)>>,
    buckets: Vec<Owned<'a>>,
}

impl<'a> Heaviest<'a> {
    /// Keeps a bucket if it is among the heaviest. `identify` is slow, and is called only then.
    fn offer(
        &mut self,
        bucket: &Bucket,
        dropped_bytes: u64,
        identify: impl FnOnce() -> Option<Owned<'a>>,
    ) {
        let bytes = Count::from(&bucket.passed).bytes.wrapping_add(dropped_bytes);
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
