//! One screen of `top`. The daemon sorts and filters, so the answer is as small for half a million
//! subscribers as for a hundred.

use std::cmp::Reverse;

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};
use shaper_common::abi::{
    compiled_policy::CompiledEntry,
    counters::Verdict,
    time::{TICKS_PER_SECOND, Ticks},
};
use shaper_policy::{
    model::calendar::Moment,
    syntax::{problems::Problems, quantity::Time, values::Action},
};

use super::{
    Count,
    flows::{Flow, Flows},
    quality::Tcp,
    quotas::{QuotaUse, Quotas},
    stats::RuleStats,
    tree::{self, Listing, PoolSide, fold_idle},
};
use crate::{quality::Monitor, view::View};

/// The most flows, pools and quotas. There are up to twice as many rules, to scroll either way.
pub const ROWS: usize = 100;

/// What the viewer has chosen to see.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Focus {
    /// Between the two readings that give the rates.
    pub interval: Option<Time>,
    pub order: Order,
    pub filter: String,
    /// The place of a rule among those that the filter leaves. Those around it are listed.
    pub selected: usize,
    /// The rule whose flows are shown.
    pub opened: Option<String>,
    /// Leaves out flows and quotas, which take longest to read.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub brief: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    Policy,
    #[default]
    Passing,
    Dropping,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Screen {
    /// Those that are limited.
    pub interfaces: Vec<String>,
    pub has_containers: bool,
    /// The one that `rules` have passed.
    #[serde(default)]
    pub filter: String,
    /// Of all rules and subscribers together.
    pub bit_rates: BitRates,
    /// How many come ahead of `rules`.
    pub skipped: usize,
    pub rules: Vec<LiveRule>,
    pub flows: Vec<Flow>,
    /// The busiest first, and how many more are idle.
    pub pools: Vec<LivePool>,
    #[serde(default)]
    pub idle_pools: usize,
    pub quotas: Vec<QuotaUse>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LiveRule {
    pub action: Action,
    pub bit_rates: BitRates,
    pub stats: RuleStats,
    #[serde(flatten)]
    pub tcp: Tcp,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LivePool {
    #[serde(flatten)]
    pub side: PoolSide,
    #[serde(flatten)]
    pub tcp: Tcp,
}

impl Screen {
    pub fn add_tcp(&mut self, view: &View, monitor: &Monitor, now: Ticks) {
        let of = |id, has_subscriber_sides| {
            Tcp::of(&monitor.recent(id, now).quality, has_subscriber_sides)
        };
        for LiveRule { stats, tcp, .. } in &mut self.rules {
            let entry = view.policy.find_entry(&stats.name);
            *tcp = entry.map(|it| of(it.id, it.has_subscriber_sides())).unwrap_or_default();
        }
        for LivePool { side: PoolSide { stats, .. }, tcp } in &mut self.pools {
            *tcp = Tcp::of_pool(view, monitor, &stats.name, now);
        }
    }
}

/// Passed and dropped.
pub type BitRates = [f64; 2];

impl Order {
    /// Given what has passed and what has been dropped. Sort by it, and keep the order of equals.
    pub fn rank(self, [passed, dropped]: [f64; 2]) -> Reverse<u64> {
        Reverse(match self {
            Self::Policy => 0,
            Self::Passing => passed as u64,
            Self::Dropping => dropped as u64,
        })
    }
}

impl Focus {
    pub fn shows_flow(&self, flow: &Flow) -> bool {
        self.opened.as_ref().is_none_or(|rule| *rule == flow.rule)
            && (flow.rule.contains(&self.filter) || flow.key.to_string().contains(&self.filter))
    }

    /// A test of a rule's name. A rule also shows if the filter finds one of its flows.
    pub fn shows_rule(&self, flows: &[Flow]) -> impl Fn(&str) -> bool {
        let found = flows.iter().filter(|flow| self.shows_flow(flow));
        let with_flows = HashSet::from_iter(found.map(|flow| flow.rule.as_str()));
        move |name| name.contains(&self.filter) || with_flows.contains(name)
    }
}

/// The first of the two readings. It goes by ids, so the policy may change before the second.
pub struct Baseline {
    at: Ticks,
    /// The bytes passed and dropped, of those that have any.
    bytes: HashMap<u64, [u64; 2]>,
    pools: tree::Baseline,
}

fn bytes_of(view: &View, entry: CompiledEntry) -> [u64; 2] {
    let counts = view.total_counts(entry);
    [counts[Verdict::Pass].bytes, counts.dropped().bytes]
}

impl Baseline {
    pub fn read(view: &View, now: Ticks) -> Self {
        let all = view.compiled_entries().map(|entry| (entry.id, bytes_of(view, entry)));
        let bytes = all.filter(|(_, bytes)| *bytes != [0; 2]).collect();
        Self { at: now, bytes, pools: tree::Baseline::read(view, Listing::Nothing, now) }
    }

    /// Leaves `interfaces` and what is measured of TCP empty: only the daemon knows those.
    pub fn compare(&self, view: &View, focus: &Focus, now: Moment) -> Result<Screen, Problems> {
        let is_opened = |name: &str| focus.opened.as_deref().is_none_or(|opened| opened == name);
        let (Flows { flows }, Quotas { quotas, .. }) = match focus.brief {
            true => Default::default(),
            false => (
                Flows::of(view, ROWS, |it| is_opened(it.name), None, now.ticks),
                Quotas::read(view, None, None, ROWS, now)?,
            ),
        };
        let (bit_rates, skipped, rules) = self.rules(view, focus, &flows, now.ticks);
        let tree = self.pools.compare(view, 0, now.ticks);
        let (busy, idle) = fold_idle(&tree.pools);
        let sides = busy.into_iter().flat_map(|it| &it.directions).take(ROWS);
        let pools =
            sides.map(|side| LivePool { side: side.clone(), tcp: Tcp::default() }).collect();
        Ok(Screen {
            interfaces: Vec::new(),
            has_containers: !view.policy.container_rules.is_empty(),
            filter: focus.filter.clone(),
            idle_pools: idle.len(),
            bit_rates,
            skipped,
            rules,
            flows,
            pools,
            quotas,
        })
    }

    /// Gives the rates of all, and the rules around the selected one with the number ahead of those.
    fn rules(
        &self,
        view: &View,
        focus: &Focus,
        flows: &[Flow],
        now: Ticks,
    ) -> (BitRates, usize, Vec<LiveRule>) {
        let (shows, mut total, mut shown) = (focus.shows_rule(flows), [0.0; 2], Vec::new());
        let roster = &view.policy.roster;
        let found = if focus.filter.is_empty() { Vec::new() } else { roster.search(&focus.filter) };
        let found = HashSet::from_iter(found.into_iter().map(|index| roster.summaries[index].id));
        for (entry, compiled) in view.entries() {
            let rates = self.bit_rates(view, compiled, now);
            total = [total[0] + rates[0], total[1] + rates[1]];
            shown.extend(
                (found.contains(&entry.id) || shows(entry.name)).then_some((entry.id, rates)),
            );
        }
        shown.sort_by_key(|(_, rates)| focus.order.rank(*rates));
        let skipped = focus.selected.min(shown.len()).saturating_sub(ROWS);
        let rules = shown.into_iter().skip(skipped).take(2 * ROWS).filter_map(|(id, bit_rates)| {
            let (entry, compiled) = view.entry(id)?;
            let stats = RuleStats::read(view, entry, compiled);
            Some(LiveRule { action: entry.config.action, bit_rates, stats, tcp: Tcp::default() })
        });
        (total, skipped, rules.collect())
    }

    fn bit_rates(&self, view: &View, entry: CompiledEntry, now: Ticks) -> BitRates {
        let seconds = now.saturating_sub(self.at).max(1) as f64 / TICKS_PER_SECOND as f64;
        let earlier = self.bytes.get(&entry.id).copied().unwrap_or_default();
        let later = bytes_of(view, entry);
        [0, 1].map(|verdict| {
            let bytes = later[verdict].saturating_sub(earlier[verdict]);
            Count { packets: 0, bytes }.bits_per_second(seconds)
        })
    }
}
