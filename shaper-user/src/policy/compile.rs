//! Turns a policy into the image that the decision runs on.

use std::{
    borrow::Cow,
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use bytemuck::{Pod, Zeroable};
use shaper_common::{
    classify::{Match, Memo},
    flows::WAYS,
    image::{Axis, Block, Entry, Header, Table, axis},
    key::{Field, Mask, Secret, family, scramble},
};

use super::{
    MAX_RULES, MAX_SUBSCRIBERS, Policy,
    classifier::{Classifier, Interner, Steps},
    conditions::{Conditions, axis_of},
    rule::Id,
};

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
        let memos = (1 << (max_flows / 2).ilog2()).clamp(FEWEST_MEMOS, Memo::MAX_COUNT);
        Self { sets: max_flows.div_ceil(WAYS as u32), memos, cpus }
    }

    /// How many accounts each side of a rule or subscriber has.
    pub fn accounts_per_side(self, id: Id) -> u32 {
        if id.is_subscriber() { 1 } else { self.cpus }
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
    /// first account of each of [`Policy::parties`].
    pub fn compile<'a>(
        &'a mut self,
        policy: &'a Policy,
        interfaces: &[(u32, String)],
        accounts: &[u32],
    ) -> Draft<'a> {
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

        let mut plans = Interner::default();
        let mut plan_of = |treatment: &super::Treatment| 2 * plans.index_of(&treatment.plans);
        let services: Vec<_> =
            roster.services.iter().map(|service| plan_of(&service.treatment)).collect();
        let (rule_accounts, subscriber_accounts) = accounts.split_at(policy.rules.len());
        let subscribers = roster.subscribers.iter().zip(subscriber_accounts);
        let mut entries: Vec<_> = subscribers
            .map(|(it, &account)| Entry { id: it.id.0, account, plan: services[it.service] })
            .collect();
        for (index, exception) in &policy.exceptions {
            entries[*index].plan = plan_of(&exception.service.treatment);
        }
        let first_rule = entries.len();
        let rules = policy.rules.iter().zip(rule_accounts);
        entries.extend(rules.map(|(it, &account)| Entry {
            id: it.id.0,
            account,
            plan: plan_of(&it.treatment),
        }));

        let mut draft = Draft { header: Header::zeroed(), tables: Vec::new(), blocks: 1 };
        let mut axes: Vec<_> =
            classifier.axes.iter().chain(&roster.owners).map(|steps| draft.axis(steps)).collect();
        let files = files_by_interface(policy, interfaces);
        axes.push(Axis {
            starts: draft.own(&files.starts),
            values: draft.own(&files.values),
            steps: files.starts.len() as u32,
            reserved: 0,
        });
        let terms: Vec<_> = classifier.terms.iter().map(|rule| first_rule as u32 + rule).collect();
        draft.header = Header {
            cpus: self.dimensions.cpus,
            catch_all: [false, true].map(|egress| {
                catch_all(policy, egress).map_or(Entry::zeroed(), |rule| entries[first_rule + rule])
            }),
            plans: draft.own(plans.items.as_flattened()),
            entries: draft.own(&entries),
            secret: self.secret,
            tested: tested(classifier, policy, &files),
            memo_salt: scramble(self.images),
            axes: draft.own(&axes),
            rows: draft.borrow(&classifier.rows),
            chunks: draft.borrow(&classifier.chunks),
            chunks_per_row: classifier.chunks_per_row as u32,
            terms: draft.own(&terms),
            subscribers: first_rule as u32,
            reserved: Default::default(),
        };
        draft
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

/// An image whose tables have their places, and have yet to be copied there.
pub struct Draft<'a> {
    header: Header,
    tables: Vec<(usize, Cow<'a, [u8]>)>,
    blocks: usize,
}

impl<'a> Draft<'a> {
    pub fn blocks(&self) -> usize {
        self.blocks
    }

    pub fn write(&self, image: &mut [Block]) {
        image[0] = bytemuck::cast(self.header);
        for (first, bytes) in &self.tables {
            bytemuck::cast_slice_mut(&mut image[*first..])[..bytes.len()].copy_from_slice(bytes);
        }
    }

    fn place<T: Pod>(&mut self, bytes: Cow<'a, [u8]>) -> Table<T> {
        let first = self.blocks;
        self.blocks += bytes.len().div_ceil(size_of::<Block>());
        self.tables.push((first, bytes));
        Table::at(first as u32)
    }

    fn borrow<T: Pod>(&mut self, items: &'a [T]) -> Table<T> {
        self.place(Cow::Borrowed(bytemuck::cast_slice(items)))
    }

    fn own<T: Pod>(&mut self, items: &[T]) -> Table<T> {
        self.place(Cow::Owned(bytemuck::cast_slice(items).to_vec()))
    }

    fn axis(&mut self, steps: &'a Steps) -> Axis {
        let (starts, values) = (self.borrow(&steps.starts), self.borrow(&steps.values));
        Axis { starts, values, steps: steps.starts.len() as u32, reserved: 0 }
    }
}
