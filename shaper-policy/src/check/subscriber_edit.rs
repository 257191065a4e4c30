//! Adds and removes one subscriber, without reading any file again.

use std::{collections::BTreeSet, sync::Arc};

use super::{edit::Edited, overrides, references::References, subscriber_spec::SubscriberSpec};
use crate::{
    model::{
        limits::MAX_SUBSCRIBERS,
        owners::Clash,
        policy::Policy,
        roster::Roster,
        subscribers::{Origin, Subscriber},
    },
    refuse,
    syntax::{
        files::Provenance,
        problems::{Place, Problems, suggest},
        values::check_name,
    },
};

impl Policy {
    /// Adding it again changes nothing. Unless it `replaces`, one that differs is refused.
    pub fn add_subscriber(&self, name: &str, spec: &SubscriberSpec, replaces: bool) -> Edited {
        check_name(name).map_err(Problems::of)?;
        let refuse = |why: String| Problems::of(format!("subscriber `{name}`: {why}"));
        if self.rule_index(name).is_some() {
            return Err(refuse("a rule has that name: choose another".into()));
        }
        let known = self.roster.index_of(name).map(|_| self.listed(name)).transpose()?;
        let old = known.map(|index| &self.roster.subscribers[index]);
        let mut tables = self.roster.tables.clone();
        let resolved = spec.resolve(name, old.map(|it| it.table), &mut tables, self);
        let (new, exception) = resolved.map_err(|(_, why)| refuse(why))?;
        if let Some((index, old)) = known.zip(old) {
            let nets = |it: &Subscriber| BTreeSet::from_iter(it.addresses.iter().map(|net| net.0));
            if (nets(old), &old.circuit, old.table) == (nets(&new), &new.circuit, new.table)
                && (new.devices.is_empty() || old.devices == new.devices)
                && *self.subscriber(index).fields == exception.service.fields
            {
                return Ok((self.clone(), Problems::default()));
            } else if !replaces {
                let advice = "change it with `shaper set`, or add it with --replace";
                refuse!("subscriber `{name}` exists already: {advice}");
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
        References::of(&policy, Provenance::New).check_subscriber(index, nowhere, &mut problems);
        policy.warn_of_lowered_minimum(index, &mut problems);
        overrides::warn(&policy.roster.only(index), &policy.rules, |_| nowhere(), &mut problems);
        policy.warn_of_minimum(policy.subscriber(index), &mut problems);
        if self.roster.tables.is_empty() && self.interfaces.len() > 1 {
            let risk = "a packet that crosses two of the interfaces is charged twice";
            let advice = "name one with `interface` in a [[subscribers]] section";
            problems.warn(nowhere(), format!("{risk}: {advice}"));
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
            None if let Some(owner) = self.sole_owner(name)? => {
                format!("no subscriber is named `{name}`; it belongs to `{}`", owner.name)
            }
            None => {
                let names =
                    subscribers.iter().filter(|it| is_listed(it)).map(|it| it.name.as_str());
                let hint = self.roster.candidates(name).unwrap_or_else(|| suggest(name, names));
                format!("no subscriber is named `{name}`; {hint}")
            }
        }))
    }
}
