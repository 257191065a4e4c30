//! Turns a policy into the blocks that the decision runs on.

pub mod classifier;
mod dimensions;
mod host;
pub mod size;
mod stages;
mod trie;

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use bytemuck::{Pod, Zeroable};
use foldhash::HashMap;
use shaper_common::{
    abi::{
        bucket::Limits,
        compiled_policy::{
            Axes, Axis, Block, CompiledAction, CompiledEntry, Header, NONE, Slice, axis,
        },
        key::{Field, Mask, Secret, family, scramble},
        side::{Direction, Side},
    },
    classify::Match,
    limiter::quota_table,
};

use self::{
    classifier::{Classifier, Interner},
    stages::StageCompiler,
    trie::Trie,
};
pub use self::{
    dimensions::Dimensions,
    host::{Host, name_id},
};
use super::model::{
    action::ActionConfig,
    calendar::Moment,
    conditions::{self, Conditions},
    limits::{MAX_RULES, MAX_SUBSCRIBERS},
    policy::Policy,
    rule::Rule,
    steps::Steps,
    tree::Tree,
};
use crate::syntax::{addresses::Addresses, ranges::FAMILIES};

const _: () = assert!(MAX_RULES + MAX_SUBSCRIBERS < Match::MAX_ENTRIES as usize);

pub struct Compiled {
    pub blocks: Vec<Block>,
    /// By pool and side.
    pub pool_limits: Vec<[Limits; 2]>,
    pub tree: Tree,
}

/// The first slot of each of [`Policy::ids`], and of each pool.
#[derive(Clone, Default)]
pub struct Slots {
    pub entries: Vec<u32>,
    pub pools: Vec<u32>,
}

/// Keeps the last classifier and its tries, since most changes leave all conditions as they were.
pub struct Compiler {
    pub dimensions: Dimensions,
    secret: Secret,
    generations: u64,
    built_for: (Vec<Arc<Conditions>>, Host),
    classifier: Classifier,
    tries: Vec<Trie>,
}

impl Compiler {
    pub fn new(dimensions: Dimensions, secret: Secret) -> Self {
        // Start at random: the match cache may still hold entries under an earlier daemon's salts.
        let generations = RandomState::new().hash_one(());
        Self {
            dimensions,
            secret,
            generations,
            built_for: Default::default(),
            classifier: Classifier::default(),
            tries: Vec::new(),
        }
    }

    pub fn compile(
        &mut self,
        policy: &Policy,
        host: &Host,
        slots: &Slots,
        now: Moment,
    ) -> Compiled {
        let wanted =
            (policy.rules.iter().map(|rule| rule.conditions.clone()).collect(), host.clone());
        if self.built_for != wanted {
            self.built_for = wanted;
            self.classifier = Classifier::build(&self.built_for.0, Some(host));
            self.tries = self.classifier.axes.iter().map(Trie::of_list).collect();
        }
        self.generations = self.generations.wrapping_add(1);
        let (classifier, roster) = (&self.classifier, &policy.roster);

        let mut stage_compiler = StageCompiler::new(policy, &slots.pools);
        let (mut actions, mut extras) = (Actions::default(), Interner::default());
        let mut action_of = |config: &ActionConfig| {
            let stages = extras.index_of(&config.extras);
            let complete = |it: CompiledAction| {
                let flags = it.flags | stage_compiler.flags_of(&it, config);
                CompiledAction { stages, flags, ..it }
            };
            let alternative = config.alternative.as_ref().map(|it| it.map(complete));
            actions.index_of(config.compiled.map(complete), alternative)
        };
        let services: Vec<_> =
            policy.services.iter().map(|service| action_of(&service.config)).collect();
        let (rule_slots, subscriber_slots) = slots.entries.split_at(policy.rules.len());
        let subscribers = roster.summaries.iter().zip(subscriber_slots);
        let mut entries: Vec<_> = subscribers
            .map(|(it, &slot)| CompiledEntry {
                id: it.id.0,
                slot,
                action: it.service.map_or(0, |service| services[service]),
            })
            .collect();
        for (index, exception) in &policy.exceptions {
            entries[*index].action = action_of(&exception.service.config);
        }
        let first_rule = entries.len();
        let rules = policy.rules.iter().zip(rule_slots);
        entries.extend(rules.map(|(it, &slot)| CompiledEntry {
            id: it.id.0,
            slot,
            action: action_of(&it.config),
        }));

        let stages =
            Vec::from_iter(extras.items.iter().map(|extras| stage_compiler.compile(extras, now)));
        let catch_all = Direction::BOTH.map(|direction| {
            catch_all(policy, direction)
                .map_or(CompiledEntry::zeroed(), |rule| entries[first_rule + rule])
        });
        let all_actions = &actions.all;

        let (mut image, files) = (ImageBuilder::default(), host.files(policy));
        let terms = classifier.terms.iter().map(|rule| rule.saturating_add(first_rule as u32));
        let terms = Vec::from_iter(terms);
        let header = Header {
            rule_slots: self.dimensions.rule_slots(),
            catch_all,
            catch_all_actions: Direction::BOTH.map(|direction| {
                let index = catch_all[direction].action + Side::from(direction) as u32;
                all_actions.get(index as usize).copied().unwrap_or_default()
            }),
            stages: image.add(&stages),
            quota_order: quota_table::order_for(policy.settings.max_quota_keys),
            quota_keys: policy.settings.max_quota_keys,
            quota_keys_per_rule: quota_keys_per_rule(policy),
            levels: image.add(&stage_compiler.levels),
            node_sets: self.dimensions.node_sets,
            actions: image.add(all_actions),
            entries: image.add(&entries),
            secret: self.secret,
            tested: tested(classifier, policy, &files),
            cache_salt: scramble(self.generations),
            rows: image.add(&classifier.rows),
            chunks: image.add(&classifier.chunks),
            chunks_per_row: classifier.chunks_per_row as u32,
            terms: image.add(&terms),
            subscribers: first_rule as u32,
            flags: policy.needs() | if host.are_stacked { Header::STACKED_INTERFACES } else { 0 },
            axes: {
                let owners = roster.owners.each_ref().map(Trie::of);
                let of_host = [&files, &host.cgroup_names(), &host.tunnels(policy)].map(Trie::of);
                let of_rules = (0..).map(axis::place).zip(&self.tries);
                let others = (axis::OWNER..).zip(&owners).chain((axis::FILES..).zip(&of_host));
                let defaults = Trie::of(&defaults(policy, first_rule));
                let allowed = while_suspended(policy).each_ref().map(Trie::of);
                let others = others.chain((axis::WHILE_SUSPENDED..).zip(&allowed));
                image.axes(of_rules.chain(others).chain([(axis::DEFAULTS, &defaults)]), classifier)
            },
        };
        let StageCompiler { limits: pool_limits, tree, .. } = stage_compiler;
        Compiled { blocks: image.finish(header), pool_limits, tree }
    }
}

type Sides = [CompiledAction; 2];

/// The table of actions, which has each pair of sides once, and its alternative right behind it.
#[derive(Default)]
struct Actions {
    all: Vec<CompiledAction>,
    indices: HashMap<(Sides, Option<Box<Sides>>), u32>,
}

impl Actions {
    fn index_of(&mut self, usual: Sides, alternative: Option<Sides>) -> u32 {
        *self.indices.entry((usual, alternative.map(Box::new))).or_insert_with(|| {
            let index = self.all.len() as u32;
            self.all.extend(usual.iter().chain(alternative.iter().flatten()));
            index
        })
    }
}

/// For [`axis::WHILE_SUSPENDED`].
fn while_suspended(policy: &Policy) -> [Steps; FAMILIES] {
    Addresses::of(&policy.while_suspended).0.map(|ranges| {
        let mut everywhere = Steps::default();
        everywhere.set_from(0, 0);
        Steps::default().overlaid(&everywhere, &ranges)
    })
}

/// Each rule that enforces a quota for each key is sure of an equal part of the table.
fn quota_keys_per_rule(policy: &Policy) -> u32 {
    let has_keys = |rule: &&Arc<Rule>| rule.config.has_keyed_quota() && !rule.config.observe;
    policy.settings.max_quota_keys / policy.rules.iter().filter(has_keys).count().max(1) as u32
}

/// The first rule for a direction, if it has no other condition.
fn catch_all(policy: &Policy, direction: Direction) -> Option<usize> {
    let first =
        policy.rules.iter().position(|rule| rule.conditions.direction.includes(direction))?;
    policy.rules[first].conditions.takes_all(direction).then_some(first)
}

/// For [`axis::DEFAULTS`].
fn defaults(policy: &Policy, first_rule: usize) -> Steps {
    let mut steps = Steps::default();
    for direction in Direction::BOTH {
        let mut conditions = policy.rules.iter().map(|rule| &rule.conditions);
        let rule =
            conditions.position(|it| it.direction.includes(direction) && it.is_unconditional());
        steps.set_from(direction as u128, rule.map_or(NONE, |it| (first_rule + it) as u32));
    }
    if steps.values == [NONE] { Steps::default() } else { steps }
}

/// The bits of a key that the policy tests. The match cache is keyed on these alone, so the fewer
/// they are, the more packets share an entry.
fn tested(classifier: &Classifier, policy: &Policy, files: &Steps) -> Mask {
    let owners = policy.roster.owners.each_ref().map(Steps::significant_bits);
    let bits = |end: u32, family: u64| {
        let (rules, owners) = (
            classifier.axes[end as usize + family as usize].significant_bits(),
            owners[family as usize],
        );
        [rules[0] | owners[0], rules[1] | owners[1]]
    };
    let mut mask = Mask {
        v4: bits(axis::SRC, family::V4)[0] | bits(axis::DST, family::V4)[0] >> 32,
        src6: bits(axis::SRC, family::V6),
        dst6: bits(axis::DST, family::V6),
        ..Mask::default()
    };
    let asked = conditions::fields().filter(|it| !classifier.axes[it.0 as usize].starts.is_empty());
    let asked = asked.map(|(_, field)| field);
    let for_subscribers = (!files.starts.is_empty()).then_some(Field::INTERFACE);
    asked
        .chain([Field::FAMILY, Field::TRAITS])
        .chain(for_subscribers)
        .for_each(|field| mask.keep(field));
    mask
}

/// Collects the blocks of a compiled policy. Block 0 is kept for the header, which is written last.
struct ImageBuilder(Vec<Block>);

impl Default for ImageBuilder {
    fn default() -> Self {
        Self(vec![Block::zeroed()])
    }
}

impl ImageBuilder {
    fn add<T: Pod>(&mut self, items: &[T]) -> Slice<T> {
        let (first, bytes) = (self.0.len(), bytemuck::cast_slice::<_, u8>(items));
        let blocks = bytes.len().div_ceil(size_of::<Block>());
        // Doubling would set aside hundreds of megabytes for the largest policies.
        self.0.reserve_exact(blocks);
        self.0.resize(first + blocks, Block::zeroed());
        bytemuck::cast_slice_mut(&mut self.0[first..])[..bytes.len()].copy_from_slice(bytes);
        Slice::at(first as u32)
    }

    fn axis(&mut self, Trie(nodes): &Trie) -> Axis {
        Axis { nodes: self.add(nodes), len: nodes.len() as u32, ..Axis::zeroed() }
    }

    /// Each of `tries` comes with its place.
    fn axes<'a>(
        &mut self,
        tries: impl Iterator<Item = (u32, &'a Trie)>,
        classifier: &Classifier,
    ) -> Slice<Axes> {
        let mut axes = Axes::zeroed();
        for (number, trie) in tries {
            axes[number as usize] = self.axis(trie);
        }
        for (axis, mask) in axes[axis::FIRST_MARK as usize..].iter_mut().zip(&classifier.masks) {
            axis.mask = *mask;
        }
        for (place, columns) in (0..).map(axis::place).zip(classifier.asked_by) {
            axes[place as usize].asked_by = columns;
        }
        self.add(&[axes])
    }

    fn finish(mut self, header: Header) -> Vec<Block> {
        self.0[0] = bytemuck::cast(header);
        self.0
    }
}
