//! All subscribers of a policy, to be found by place, name or address.

use std::{collections::BTreeSet, sync::Arc};

use foldhash::HashMap;
use shaper_common::abi::{compiled_policy::NONE, id::Id};

use super::{
    owners::{self, Clash, Hull, Owners},
    subscribers::{Origin, Service, Subscriber, SubscriberFile},
};
use crate::syntax::{fields::Fields, problems::Place, values::Net};

/// What each change has to know of every subscriber. These lie side by side, and so miss no cache.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    pub id: Id,
    pub service: Option<usize>,
    hull: Hull,
}

impl Summary {
    fn of(subscriber: &Subscriber) -> Self {
        Self {
            id: subscriber.id,
            service: subscriber.service,
            hull: Hull::of(&subscriber.addresses),
        }
    }
}

/// A roster with one subscriber changed shares all the others with this one.
#[derive(Debug, Default)]
pub struct Roster {
    pub tables: Vec<SubscriberFile>,
    pub subscribers: Vec<Arc<Subscriber>>,
    pub summaries: Vec<Summary>,
    pub services: Arc<Vec<Service>>,
    /// A bit for each file in which some row delays.
    pub rows_delay: u32,
    pub owners: Owners,
    /// The names of the rows that have been removed or replaced.
    pub displaced: BTreeSet<String>,
    /// By [`Id::of_subscriber`] of the name.
    by_name: HashMap<Id, usize>,
}

impl Roster {
    /// It leaves the `owners` as they are.
    pub fn push(&mut self, subscriber: Subscriber) -> usize {
        self.by_name.insert(Id::of_subscriber(&subscriber.name), self.subscribers.len());
        self.summaries.push(Summary::of(&subscriber));
        self.subscribers.push(Arc::new(subscriber));
        self.subscribers.len() - 1
    }

    /// How many subscribers there are, which unlisted addresses are not.
    pub fn count(&self) -> usize {
        self.subscribers.len() - self.tables.iter().filter(|it| it.unlisted.is_some()).count()
    }

    pub fn index_of(&self, name: &str) -> Option<usize> {
        self.by_name.get(&Id::of_subscriber(name)).copied()
    }

    pub fn index_of_id(&self, id: Id) -> Option<usize> {
        // Ids of one name differ only in these bits.
        let index = *self.by_name.get(&Id(id.0 | 0b11))?;
        (self.subscribers[index].id == id).then_some(index)
    }

    /// The subscribers with an address in `range`, some more than once.
    pub fn owners_within(&self, family: usize, range: (u128, u128)) -> impl Iterator<Item = usize> {
        let owners = self.owners[family].within(range).iter().filter(|owner| **owner != NONE);
        owners.map(|owner| owners::index_in(*owner))
    }

    /// That of its row, if it has one.
    pub fn place_of(&self, index: usize) -> Place {
        let subscriber = &self.subscribers[index];
        match subscriber.origin {
            Origin::Row { line } => {
                Place { file: self.tables[subscriber.table].path.clone(), line: Some(line) }
            }
            Origin::Added | Origin::Unlisted => Place::NOWHERE,
        }
    }

    /// What a subscriber has where no exception says otherwise.
    pub fn fields_of(&self, index: usize) -> &Fields {
        let Subscriber { service, table, .. } = *self.subscribers[index];
        service.map_or(&self.tables[table].defaults, |service| &self.services[service].fields)
    }

    /// With `subscriber` in the place of its namesake, or else last.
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

    /// Those after `index` move up.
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

    /// With no subscriber but this one.
    pub fn only(&self, index: usize) -> Self {
        let mut roster = Self { tables: self.tables.clone(), ..Self::default() };
        roster.push(Subscriber::clone(&self.subscribers[index]));
        Self { owners: owners::of_all(&roster.subscribers, drop), ..roster }
    }

    /// All that have an address in `nets`, and some more.
    fn near(&self, nets: &[Net]) -> impl Iterator<Item = (usize, &Arc<Subscriber>)> {
        let hull = Hull::of(nets);
        let all = self.subscribers.iter().enumerate().zip(&self.summaries);
        all.filter(move |(_, summary)| summary.hull.meets(&hull)).map(|(it, _)| it)
    }

    /// A copy with no `owners`, in which the subscriber at `index` is about to give way.
    fn displacing(&self, index: Option<usize>) -> Self {
        let leaving = index.map(|index| &self.subscribers[index]);
        let row = leaving.filter(|it| matches!(it.origin, Origin::Row { .. }));
        Self {
            tables: self.tables.clone(),
            subscribers: self.subscribers.clone(),
            summaries: self.summaries.clone(),
            services: self.services.clone(),
            rows_delay: self.rows_delay,
            owners: Owners::default(),
            displaced: self.displaced.iter().chain(row.map(|it| &it.name)).cloned().collect(),
            by_name: self.by_name.clone(),
        }
    }
}
