//! Turns a policy into the image that the decision runs on.

pub mod classifier;
pub mod size;

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use bytemuck::{Pod, Zeroable};
use shaper_common::{
    abi::{
        compiled_policy::{
            Axis, Block, CompiledAction, CompiledEntry, Header, Stages, Table, axis,
        },
        key::{Field, Mask, Secret, family, scramble},
    },
    classify::{Match, MatchCache},
    flows::WAYS,
};

use self::classifier::{Classifier, Interner};
use super::{
    model::{
        action::{Extras, Share},
        calendar::Moment,
        conditions::{Conditions, axis_of},
        limits::{MAX_RULES, MAX_SUBSCRIBERS},
        policy::Policy,
        steps::Steps,
    },
    syntax::values::WhenFull,
};
use shaper_common::abi::id::Id;

const _: () = assert!(MAX_RULES + MAX_SUBSCRIBERS < Match::MAX_ENTRIES as usize);

/// The sizes of the tables that outlast any one policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dimensions {
    pub sets: u32,
    pub memos: u32,
    pub cpus: u32,
}

impl Dimensions {
    pub fn new(max_flows: u32, cpus: u32) -> Self {
        const FEWEST_MEMOS: u32 = 1 << 12;
        let memos = (1 << (max_flows / 2).ilog2()).clamp(FEWEST_MEMOS, MatchCache::MAX_COUNT);
        Self { sets: max_flows.div_ceil(WAYS as u32), memos, cpus }
    }

    /// The host's own accounts come first: one for each CPU, then one for each side of the
    /// subscribers that have been removed.
    pub fn host_accounts(self) -> u32 {
        self.cpus + 2
    }

    /// How many accounts each side of a rule or subscriber has.
    pub fn accounts_per_side(self, id: Id) -> u32 {
        if id.is_rule() { self.cpus } else { 1 }
    }
}

/// Keeps the last classifier, since most changes leave all conditions as they were.
pub struct Compiler {
    dimensions: Dimensions,
    secret: Secret,
    images: u64,
    built_for: (Vec<Arc<Conditions>>, Vec<(u32, String)>),
    classifier: Classifier,
}

impl Compiler {
    pub fn new(dimensions: Dimensions, secret: Secret) -> Self {
        // An earlier daemon's programs may still remember answers under the salts that it used.
        let images = RandomState::new().hash_one(());
        Self {
            dimensions,
            secret,
            images,
            built_for: Default::default(),
            classifier: Classifier::default(),
        }
    }

    /// `interfaces` are those that packets can come from, by index and name. `accounts` has the
    /// first account of each of [`Policy::ids`].
    pub fn compile(
        &mut self,
        policy: &Policy,
        interfaces: &[(u32, String)],
        accounts: &[u32],
        now: Moment,
    ) -> Vec<Block> {
        let wanted = (
            policy.rules.iter().map(|rule| rule.conditions.clone()).collect(),
            interfaces.to_vec(),
        );
        if self.built_for != wanted {
            self.built_for = wanted;
            self.classifier = Classifier::build(&self.built_for.0, Some(interfaces));
        }
        self.images = self.images.wrapping_add(1);
        let (classifier, roster) = (&self.classifier, &policy.roster);

        let (mut plans, mut extras) = (Interner::default(), Interner::default());
        let mut plan_of = |config: &crate::policy::model::action::ActionConfig| {
            let stages = extras.index_of(&config.extras);
            2 * plans.index_of(&config.plans.map(|plan| CompiledAction { stages, ..plan }))
        };
        let services: Vec<_> =
            roster.services.iter().map(|service| plan_of(&service.config)).collect();
        let (rule_accounts, subscriber_accounts) = accounts.split_at(policy.rules.len());
        let subscribers = roster.subscribers.iter().zip(subscriber_accounts);
        let mut entries: Vec<_> = subscribers
            .map(|(it, &account)| CompiledEntry {
                id: it.id.0,
                account,
                plan: services[it.service],
            })
            .collect();
        for (index, exception) in &policy.exceptions {
            entries[*index].plan = plan_of(&exception.service.config);
        }
        let first_rule = entries.len();
        let rules = policy.rules.iter().zip(rule_accounts);
        entries.extend(rules.map(|(it, &account)| CompiledEntry {
            id: it.id.0,
            account,
            plan: plan_of(&it.config),
        }));

        let pool_accounts = &accounts[entries.len()..];
        let stages = Vec::from_iter(
            extras.items.iter().map(|extras| stages(extras, policy, pool_accounts, now)),
        );
        let catch_all = [false, true].map(|egress| {
            catch_all(policy, egress)
                .map_or(CompiledEntry::zeroed(), |rule| entries[first_rule + rule])
        });
        let all_plans = plans.items.as_flattened();

        let mut draft = Draft(vec![Block::zeroed()]);
        let mut axes: Vec<_> =
            classifier.axes.iter().chain(&roster.owners).map(|steps| draft.axis(steps)).collect();
        let files = files_by_interface(policy, interfaces);
        axes.push(draft.axis(&files));
        let terms: Vec<_> = classifier.terms.iter().map(|rule| first_rule as u32 + rule).collect();
        let header = Header {
            cpus: self.dimensions.cpus,
            catch_all,
            catch_all_plans: [0, 1].map(|side| {
                all_plans.get(catch_all[side].plan as usize + side).copied().unwrap_or_default()
            }),
            stages: draft.add(&stages),
            quota_order: policy.settings.quota_order(),
            plans: draft.add(all_plans),
            entries: draft.add(&entries),
            secret: self.secret,
            tested: tested(classifier, policy, &files),
            memo_salt: scramble(self.images),
            axes: draft.add(&axes),
            rows: draft.add(&classifier.rows),
            chunks: draft.add(&classifier.chunks),
            chunks_per_row: classifier.chunks_per_row as u32,
            terms: draft.add(&terms),
            subscribers: first_rule as u32,
            is_staged: policy.is_staged().into(),
            reserved: Default::default(),
        };
        draft.finish(header)
    }
}

fn stages(extras: &Extras, policy: &Policy, pool_accounts: &[u32], now: Moment) -> Stages {
    let membership = |share: &Share| {
        let index = policy.pool_index(&share.name)?;
        Some(policy.pools[index].membership(
            pool_accounts[index],
            share.score,
            share.overhead,
            share.queues,
        ))
    };
    Stages {
        pool: extras.pool.as_ref().and_then(membership).unwrap_or_default(),
        then: extras.then.map(|(_, limits)| limits).unwrap_or_default(),
        drops_without_slot: (policy.settings.on_quota_table_full == WhenFull::Drop).into(),
        quota: extras.quota.as_ref().map(|terms| terms.allowance(now)).unwrap_or_default(),
        ..Stages::default()
    }
}

/// The first rule for a direction, if it has no other condition.
fn catch_all(policy: &Policy, egress: bool) -> Option<usize> {
    let first = policy.rules.iter().position(|rule| rule.conditions.direction.includes(egress))?;
    let Conditions { interfaces, terms, .. } = &*policy.rules[first].conditions;
    (interfaces.0.is_none() && terms.iter().any(|term| term.takes_all(egress, 0..0)))
        .then_some(first)
}

/// Empty where every file applies everywhere.
fn files_by_interface(policy: &Policy, interfaces: &[(u32, String)]) -> Steps {
    let tables: Vec<_> = policy.roster.tables.iter().map(|table| table.interfaces()).collect();
    let mut steps = Steps::default();
    if tables.iter().all(|table| table.0.is_none()) {
        return steps;
    }
    let files = |name: Option<&str>| {
        let applying = (0..)
            .zip(&tables)
            .filter(|(_, it)| name.map_or(it.0.is_none(), |name| it.include(name)));
        applying.map(|(file, _)| 1 << file).sum()
    };
    let mut interfaces = Vec::from_iter(interfaces);
    interfaces.sort();
    steps.set_from(0, files(None));
    for (index, name) in interfaces {
        steps.set_from((*index).into(), files(Some(name)));
        steps.set_from(u128::from(*index) + 1, files(None));
    }
    steps
}

/// The fewer bits a policy tests, the more packets share one remembered answer.
fn tested(classifier: &Classifier, policy: &Policy, files: &Steps) -> Mask {
    let owners = policy.roster.owners.each_ref().map(Steps::telling_bits);
    let bits = |end: u32, family: u64| {
        let (rules, owners) = (
            classifier.axes[end as usize + family as usize].telling_bits(),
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
    let asked = axis::FIELDS
        .into_iter()
        .filter(|field| !classifier.axes[axis_of(*field)].starts.is_empty());
    let for_subscribers = (!files.starts.is_empty()).then_some(Field::INTERFACE);
    asked
        .chain([Field::FAMILY, Field::TRAITS])
        .chain(for_subscribers)
        .for_each(|field| mask.keep(field));
    mask
}

/// An image that has yet to get its header.
struct Draft(Vec<Block>);

impl Draft {
    fn add<T: Pod>(&mut self, items: &[T]) -> Table<T> {
        let (first, bytes) = (self.0.len(), bytemuck::cast_slice::<_, u8>(items));
        self.0.resize(first + bytes.len().div_ceil(size_of::<Block>()), Block::zeroed());
        bytemuck::cast_slice_mut(&mut self.0[first..])[..bytes.len()].copy_from_slice(bytes);
        Table::at(first as u32)
    }

    fn axis(&mut self, steps: &Steps) -> Axis {
        let (starts, values) = (self.add(&steps.starts), self.add(&steps.values));
        Axis { starts, values, steps: steps.starts.len() as u32, reserved: 0 }
    }

    fn finish(mut self, header: Header) -> Vec<Block> {
        self.0[0] = bytemuck::cast(header);
        self.0
    }
}
