//! Adds and removes one subscriber, without reading any file again.

use std::{collections::BTreeSet, sync::Arc};

use serde_json::Value as Json;
use shaper_common::abi::id::Id;

use super::{
    edit::Edited,
    overrides,
    references::{References, Standing},
};
use crate::policy::{
    model::{
        limits::MAX_SUBSCRIBERS,
        owners::Clash,
        policy::{Exception, Policy},
        subscribers::{Origin, Roster, Service, Subscriber, SubscriberFile, misplaced},
    },
    syntax::{
        fields::Fields,
        problems::{Fault, Place, Problems, first_few, suggest},
        values::{FileName, List, Name, Net, Value, check_name},
    },
};

const MOST_NAMED: usize = 5;

/// All that a row would say about a subscriber.
#[derive(Default)]
pub struct Enrolment {
    addresses: Option<List<Net>>,
    circuit_name: Option<Name>,
    parent_node: Option<Name>,
    /// That of the section whose defaults it takes.
    file: Option<FileName>,
    pub fields: Fields,
}

impl Enrolment {
    pub fn set(&mut self, key: &str, json: &Json) -> Result<(), String> {
        fn read<T: Value>(key: &str, json: &Json) -> Result<Option<T>, String> {
            let value = (!json.is_null()).then(|| T::read(json)).transpose();
            value.map_err(|why| format!("{key}: {why}"))
        }
        match key {
            "addresses" => self.addresses = read(key, json)?,
            "circuit_name" => self.circuit_name = read(key, json)?,
            "parent_node" => self.parent_node = read(key, json)?,
            "file" => self.file = read(key, json)?,
            "address" => return Err("unknown key `address`; did you mean `addresses`?".into()),
            _ => self.fields.set(key, json)?,
        }
        Ok(())
    }

    pub(super) fn has_only_fields(&self) -> bool {
        let Self { addresses, circuit_name, parent_node, file, fields: _ } = self;
        addresses.is_none() && circuit_name.is_none() && parent_node.is_none() && file.is_none()
    }

    /// `table` is that of the subscriber that it replaces. Where there are no `tables`, it adds one.
    pub(super) fn resolve(
        &self,
        name: &str,
        table: Option<usize>,
        tables: &mut Vec<SubscriberFile>,
        policy: &Policy,
    ) -> Result<(Subscriber, Exception), Fault> {
        let addresses = self.addresses.clone().filter(|list| !list.0.is_empty());
        let List(addresses) = addresses.ok_or(("addresses", "needs `addresses`".into()))?;
        if let Some(fault) = misplaced(&self.fields).next() {
            return Err(fault);
        }
        if tables.is_empty() {
            tables.push(SubscriberFile::default());
        }
        let (table, mut own) = (self.table_among(tables, table)?, self.fields.clone());
        if let Some(Name(node)) = &self.parent_node {
            if own.pool.is_some() {
                return Err(("pool", "`pool` and `parent_node` mean the same: give one".into()));
            }
            let pool = policy.pool_for_node(&tables[table], "", node).ok_or_else(|| {
                let hint = policy.suggest_pool(node);
                ("parent_node", format!("parent node `{node}` is unknown; {hint}"))
            })?;
            own.pool = pool.map(|name| Name(name.into()));
        }
        // Its own rate for both ways counts for more than a default for one.
        for (both, sides) in [
            (own.rate.take(), [&mut own.download, &mut own.upload]),
            (own.min_rate.take(), [&mut own.min_download, &mut own.min_upload]),
        ] {
            sides.into_iter().for_each(|side| *side = side.or(both));
        }
        let service = Service::new(own.or(&tables[table].defaults), Origin::Added)?;
        let subscriber = Subscriber {
            name: name.into(),
            id: Id::of_subscriber(name),
            circuit: self.circuit_name.clone().map(|Name(name)| name),
            addresses,
            table,
            origin: Origin::Added,
            service: None,
        };
        Ok((subscriber, Exception { own, service }))
    }

    fn table_among(&self, tables: &[SubscriberFile], own: Option<usize>) -> Result<usize, Fault> {
        let those = |is_meant: &dyn Fn(&SubscriberFile) -> bool| {
            Vec::from_iter((0..tables.len()).filter(|index| is_meant(&tables[*index])))
        };
        let meant = match (&self.file, own) {
            (Some(FileName(whole)), _)
                if tables.iter().any(|it| it.path.as_ref() == Some(whole)) =>
            {
                those(&|table| table.path.as_ref() == Some(whole))
            }
            (Some(FileName(end)), _) => {
                those(&|table| table.path.as_ref().is_some_and(|path| path.ends_with(end)))
            }
            (None, Some(own)) => vec![own],
            (None, None) => those(&|table| table.path.is_none() || tables.len() == 1),
        };
        let [table] = meant[..] else {
            let paths = tables.iter().filter_map(|table| table.path.as_ref()?.to_str());
            let cure = "`file` has to name the file of one [[subscribers]] section";
            return Err(("file", format!("{cure}; {}", suggest("", paths))));
        };
        Ok(table)
    }
}

impl Policy {
    /// Adding it again changes nothing. Unless it `replaces`, one that differs is refused.
    pub fn add_subscriber(&self, name: &str, enrolment: &Enrolment, replaces: bool) -> Edited {
        check_name(name).map_err(Problems::of)?;
        let refuse = |why: String| Problems::of(format!("subscriber `{name}`: {why}"));
        if self.rule_index(name).is_some() {
            return Err(refuse("a rule has that name: choose another".into()));
        }
        let known = self.roster.index_of(name).map(|_| self.listed(name)).transpose()?;
        let old = known.map(|index| &self.roster.subscribers[index]);
        let mut tables = self.roster.tables.clone();
        let resolved = enrolment.resolve(name, old.map(|it| it.table), &mut tables, self);
        let (new, exception) = resolved.map_err(|(_, why)| refuse(why))?;
        if let Some((index, old)) = known.zip(old) {
            let nets = |it: &Subscriber| BTreeSet::from_iter(it.addresses.iter().map(|net| net.0));
            if (nets(old), &old.circuit, old.table) == (nets(&new), &new.circuit, new.table)
                && *self.subscriber(index).fields == exception.service.fields
            {
                return Ok((self.clone(), Problems::default()));
            } else if !replaces {
                let cure = "change it with `shaper set`, or add it with --replace";
                return Err(Problems::of(format!("subscriber `{name}` exists already: {cure}")));
            }
        } else if self.roster.count() >= MAX_SUBSCRIBERS {
            return Err(refuse(format!(
                "the policy is at the limit of {MAX_SUBSCRIBERS} subscribers"
            )));
        }
        let index = known.unwrap_or(self.roster.subscribers.len());
        let mut roster = self.roster.with(new).map_err(|Clash { net, first, second }| {
            let other = &self.roster.subscribers[if first == index { second } else { first }].name;
            refuse(format!("`{other}` has {net} too: give it to one of them"))
        })?;
        roster.tables = tables;
        let mut policy = Self { roster: Arc::new(roster), ..self.clone() };
        policy.exceptions.insert(index, Arc::new(exception));

        let (mut problems, nowhere) = (Problems::default(), || Place::NOWHERE);
        References::of(&policy, Standing::New).check_subscriber(index, nowhere, &mut problems);
        overrides::warn(&policy.roster.only(index), &policy.rules, |_| nowhere(), &mut problems);
        policy.warn_of_minimum(policy.subscriber(index), &mut problems);
        if self.roster.tables.is_empty() && self.interfaces.len() > 1 {
            let risk = "a packet that crosses two of the interfaces is charged twice";
            let cure = "name one with `interface` in a [[subscribers]] section";
            problems.warn(nowhere(), format!("{risk}: {cure}"));
        }
        problems.finish(policy)
    }

    pub fn remove_subscriber(&self, name: &str) -> Edited {
        let index = self.listed(name)?;
        let others = self.exceptions.iter().filter(|(other, _)| **other != index);
        let exceptions =
            others.map(|(other, it)| (other - usize::from(*other > index), it.clone()));
        let (roster, exceptions) = (Arc::new(self.roster.without(index)), exceptions.collect());
        Ok((Self { roster, exceptions, ..self.clone() }, Problems::default()))
    }

    /// The place in the roster of a subscriber that can be replaced or removed.
    pub fn listed(&self, name: &str) -> Result<usize, Problems> {
        let is_listed = |it: &Subscriber| it.origin != Origin::Unlisted;
        let Roster { subscribers, .. } = &*self.roster;
        Err(Problems::of(match self.roster.index_of(name) {
            Some(index) if is_listed(&subscribers[index]) => return Ok(index),
            Some(_) => format!("`{name}` stands for the unlisted addresses, and is no subscriber"),
            None if self.rule_index(name).is_some() => {
                format!("`{name}` is a rule, not a subscriber")
            }
            None => {
                let names =
                    subscribers.iter().filter(|it| is_listed(it)).map(|it| it.name.as_str());
                format!("no subscriber is named `{name}`; {}", suggest(name, names))
            }
        }))
    }

    /// Warns of the subscribers that were added or removed here, and that `next` does not agree on.
    pub fn warn_of_undone_enrolments(&self, next: &Self, problems: &mut Problems) {
        let has = |policy: &Self, name: &str| policy.roster.index_of(name).is_some();
        let own = self.exceptions.keys().map(|index| &self.roster.subscribers[*index]);
        let added = own.filter(|it| it.origin == Origin::Added).map(|it| &it.name);
        let lost = Vec::from_iter(added.filter(|name| !has(next, name)));
        let removed = self.roster.displaced.iter();
        let back = Vec::from_iter(removed.filter(|name| !has(self, name) && has(next, name)));
        for (names, fate) in [
            (lost, "added subscribers are in no file, and go"),
            (back, "removed subscribers are still in a file, and come back"),
        ] {
            if let Some(names) = first_few(names, MOST_NAMED, |it| format!("`{it}`")) {
                problems.warn(Place::NOWHERE, format!("these {fate}: {names}"));
            }
        }
    }
}
