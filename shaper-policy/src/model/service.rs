//! What a subscriber gets. Each field comes from the first of these that has it: a live change, a plan
//! that a live change names, its row, the plan that its row or its section names, and its section.

use super::{
    action::ActionConfig,
    policy::Policy,
    subscribers::{Origin, Subscriber, SubscriberFile},
    unlisted,
};
use crate::syntax::{
    fields::Fields,
    problems::{Fault, suggest},
};

/// Subscribers whose rows have the same cells share one.
#[derive(Debug)]
pub struct Service {
    pub table: usize,
    /// Its own fields, with nothing from a plan or from its section.
    pub written: Fields,
    /// Those in force.
    pub fields: Fields,
    pub config: ActionConfig,
    /// That a minimum has followed its rate down.
    pub warning: Option<String>,
}

impl Service {
    pub fn of_row(
        policy: &Policy,
        table: (usize, &SubscriberFile),
        cells: Fields,
    ) -> Result<Self, Fault> {
        Self::new(policy, table, &Fields::default(), &cells)
    }

    pub fn of_unlisted(table: usize, fields: Fields) -> Result<Self, Fault> {
        let config = unlisted::config(&fields)?;
        Ok(Self { table, written: fields.clone(), fields, config, warning: None })
    }

    fn new(
        policy: &Policy,
        (table, SubscriberFile { defaults, .. }): (usize, &SubscriberFile),
        live: &Fields,
        row: &Fields,
    ) -> Result<Self, Fault> {
        let written = live.or(row);
        let plan = written.plan.as_ref().or(defaults.plan.as_ref());
        let mut fields = match plan.map(|it| policy.plan(&it.0)).transpose()? {
            // Where it is connected has nothing to do with what it has bought.
            Some(plan) if live.plan.is_some() && live.plan != row.plan => {
                Fields { pool: written.pool.clone().or(plan.pool.clone()), ..live.or(plan).or(row) }
            }
            Some(plan) => written.or(plan),
            None => written.clone(),
        }
        .or(defaults);
        // A row that contradicts itself is refused, and so is a live minimum that is too high.
        let are_apart = plan.is_some()
            || (live.rates().by_side() != [None; 2] && live.minimums().by_side() == [None; 2]);
        let warning =
            are_apart.then(|| fields.lower_minimums(fields.rates().by_side(), true)).flatten();
        Ok(Self { table, written, config: ActionConfig::of_subscriber(&fields)?, fields, warning })
    }
}

impl Policy {
    pub fn plan(&self, name: &str) -> Result<&Fields, Fault> {
        self.plans.get(name).ok_or_else(|| {
            let hint = suggest(name, self.plans.keys().map(String::as_str));
            ("plan", format!("no [[plan]] is named `{name}`; {hint}"))
        })
    }

    /// The service of a subscriber that has these fields of its `own`.
    pub fn service_with(&self, subscriber: &Subscriber, own: &Fields) -> Result<Service, Fault> {
        let table = (subscriber.table, &self.roster.tables[subscriber.table]);
        match subscriber.service.map(|row| &self.services[row].written) {
            Some(row) if subscriber.origin == Origin::Unlisted => {
                Service::of_unlisted(table.0, own.or(row))
            }
            Some(row) => Service::new(self, table, own, row),
            None => Service::of_row(self, table, own.clone()),
        }
    }

    /// What its row and its section say of a subscriber.
    pub fn stated_in_files(&self, index: usize) -> Fields {
        let Subscriber { service, table, origin, .. } = *self.roster.subscribers[index];
        let defaults = &self.roster.tables[table].defaults;
        match service.map(|row| &self.services[row].written) {
            Some(row) if origin == Origin::Unlisted => row.clone(),
            Some(row) => row.or(defaults),
            None => defaults.clone(),
        }
    }
}
