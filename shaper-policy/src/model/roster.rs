//! All subscribers of a policy, to be found by place, name or address.

use std::{collections::BTreeSet, sync::Arc};

use foldhash::HashMap;
use shaper_common::abi::{compiled_policy::NONE, id::Id};

use super::{
    owners::{self, AddressBounds, Clash, Owners},
    subscribers::{Origin, Subscriber, SubscriberFile},
};
use crate::syntax::{problems::Place, values::Net};

/// What every edit reads of every subscriber, kept in one compact array so that the pass over them
/// is cheap.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    pub id: Id,
    pub service: Option<usize>,
    bounds: AddressBounds,
}

impl Summary {
    fn of(subscriber: &Subscriber) -> Self {
        Self {
            id: subscriber.id,
            service: subscriber.service,
            bounds: AddressBounds::of(&subscriber.addresses),
        }
    }
}

/// The subscribers. An edit makes a new roster, which shares all unchanged subscribers with the old
/// one.
#[derive(Debug, Default)]
pub struct Roster {
    pub tables: Vec<SubscriberFile>,
    pub subscribers: Vec<Arc<Subscriber>>,
    pub summaries: Vec<Summary>,
    pub owners: Owners,
    /// The names of the rows that have been removed or replaced.
    pub displaced: BTreeSet<String>,
    /// By [`Id::of_subscriber`] of the name.
    by_name: HashMap<Id, usize>,
}

impl Roster {
    /// Appends a subscriber. The caller must update `owners` afterwards.
    pub fn push(&mut self, subscriber: impl Into<Arc<Subscriber>>) -> usize {
        let subscriber = subscriber.into();
        self.by_name.insert(Id::of_subscriber(&subscriber.name), self.subscribers.len());
        self.summaries.push(Summary::of(&subscriber));
        self.subscribers.push(subscriber);
        self.subscribers.len() - 1
    }

    /// The number of subscribers, without the entries for unlisted addresses.
    pub fn count(&self) -> usize {
        self.subscribers.len() - self.tables.iter().filter(|it| it.unlisted.is_some()).count()
    }

    pub fn index_of(&self, name: &str) -> Option<usize> {
        self.by_name.get(&Id::of_subscriber(name)).copied()
    }

    pub fn index_of_id(&self, id: Id) -> Option<usize> {
        // The ids of a rule and a subscriber with the same name differ only in these bits.
        let index = *self.by_name.get(&Id(id.0 | 0b11))?;
        (self.subscribers[index].id == id).then_some(index)
    }

    /// The subscribers with an address in `range`, some more than once.
    pub fn owners_within(&self, family: usize, range: (u128, u128)) -> impl Iterator<Item = usize> {
        let owners = self.owners[family].within(range).iter().filter(|owner| **owner != NONE);
        owners.map(|owner| owners::index_in(*owner))
    }

    /// The file and line of a subscriber's row, if it has one.
    pub fn place_of(&self, index: usize) -> Place {
        let subscriber = &self.subscribers[index];
        match subscriber.origin {
            Origin::Row { line } => {
                Place { file: self.tables[subscriber.table].path.clone(), line: Some(line) }
            }
            Origin::Added | Origin::Unlisted => Place::NOWHERE,
        }
    }

    /// A copy in which `subscriber` replaces the one with its name, or else comes last.
    pub fn with(&self, subscriber: Subscriber) -> Result<Self, Clash> {
        let (mut changed, mut clash) = (subscriber.addresses.clone(), None);
        let index = self.index_of(&subscriber.name);
        let mut roster = self.displacing(index);
        match index {
            Some(index) => {
                changed.extend(&self.subscribers[index].addresses);
                roster.summaries[index] = Summary::of(&subscriber);
                roster.subscribers[index] = Arc::new(subscriber);
            }
            None => drop(roster.push(subscriber)),
        }
        let near = roster.near(&changed);
        roster.owners = owners::updated(&self.owners, &changed, near, |it| clash = Some(it));
        clash.map_or(Ok(roster), Err)
    }

    /// A copy without the subscriber at `index`. The later ones move up by one.
    pub fn without(&self, index: usize) -> Self {
        let mut roster = self.displacing(Some(index));
        let gone = roster.subscribers.remove(index);
        roster.summaries.remove(index);
        roster.by_name.remove(&gone.id);
        roster.by_name.values_mut().for_each(|other| *other -= usize::from(*other > index));
        let others = self.near(&gone.addresses).filter(|(other, _)| *other != index);
        roster.owners = owners::updated(&self.owners, &gone.addresses, others, drop);
        owners::close_gap(&mut roster.owners, index);
        roster
    }

    /// One with the same files, to be filled again.
    pub fn without_subscribers(&self) -> Self {
        Self { tables: self.tables.clone(), displaced: self.displaced.clone(), ..Self::default() }
    }

    /// A roster that has only the subscriber at `index`.
    pub fn only(&self, index: usize) -> Self {
        let mut roster = Self { tables: self.tables.clone(), ..Self::default() };
        roster.push(Subscriber::clone(&self.subscribers[index]));
        Self { owners: owners::of_all(&roster.subscribers, drop), ..roster }
    }

    /// Every subscriber with an address in `nets`, and perhaps some others.
    fn near(&self, nets: &[Net]) -> impl Iterator<Item = (usize, &Arc<Subscriber>)> {
        let bounds = AddressBounds::of(nets);
        let all = self.subscribers.iter().enumerate().zip(&self.summaries);
        all.filter(move |(_, summary)| summary.bounds.meets(&bounds)).map(|(it, _)| it)
    }

    /// A copy with no `owners`, for replacing or removing the subscriber at `index`. If that one
    /// comes from a row, the row is noted in `displaced`.
    fn displacing(&self, index: Option<usize>) -> Self {
        let leaving = index.map(|index| &self.subscribers[index]);
        let row = leaving.filter(|it| matches!(it.origin, Origin::Row { .. }));
        Self {
            tables: self.tables.clone(),
            subscribers: self.subscribers.clone(),
            summaries: self.summaries.clone(),
            owners: Owners::default(),
            displaced: self.displaced.iter().chain(row.map(|it| &it.name)).cloned().collect(),
            by_name: self.by_name.clone(),
        }
    }
}
