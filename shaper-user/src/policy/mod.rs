//! Text → checked policy → the contents of the kernel's maps. Nothing here needs privileges.

pub mod changes;
mod classifier;
pub mod compile;
pub mod conditions;
mod document;
pub mod edit;
pub mod fields;
pub mod files;
pub mod fleet;
mod hidden;
pub mod pool;
mod print;
pub mod problems;
pub mod quantity;
pub mod quota;
pub mod ranges;
mod references;
pub mod rule;
mod scope;
mod section;
pub mod settings;
pub mod subscribers;
#[cfg(test)]
pub mod tests;
pub mod treatment;
pub mod values;

use std::{collections::BTreeMap, sync::Arc};

pub use document::Source;
use fields::Fields;
use files::Files;
use fleet::Fleet;
use pool::Pool;
use problems::{Problems, suggest};
use rule::{Id, Rule};
use settings::Settings;
use subscribers::{Roster, Service};
use treatment::Treatment;
use values::{Direction, Glob, Hook};

pub const MAX_RULES: usize = 16_384;
pub const MAX_POOLS: usize = 1024;
pub const MAX_SUBSCRIBERS: usize = 500_000;
pub const MAX_SUBSCRIBER_FILES: usize = 31;

/// A policy with no errors. Cloning it copies no rule and no subscriber.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub settings: Settings,
    pub fleet: Option<Fleet>,
    pub pools: Vec<Pool>,
    pub interfaces: Vec<Interface>,
    pub rules: Vec<Arc<Rule>>,
    pub roster: Arc<Roster>,
    /// By the subscriber's place in the roster.
    pub exceptions: BTreeMap<usize, Arc<Exception>>,
    pub files: Files,
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Interface {
    pub name: Glob,
    pub hook: Hook,
    /// `delay` may replace a qdisc that somebody has configured.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub replace_qdisc: bool,
}

/// Fields of one subscriber that differ from its row.
#[derive(Debug)]
pub struct Exception {
    pub own: Fields,
    pub service: Service,
}

/// A rule or a subscriber.
#[derive(Clone, Copy)]
pub struct Party<'a> {
    pub name: &'a str,
    pub id: Id,
    pub fields: &'a Fields,
    pub treatment: &'a Treatment,
    pub direction: Direction,
}

impl Party<'_> {
    /// The sides that can see packets.
    pub fn sides(self) -> impl Iterator<Item = usize> {
        (0..2).filter(move |side| self.direction.includes(*side == 1))
    }

    pub fn side_name(self, side: usize) -> &'static str {
        let names =
            if self.id.is_subscriber() { ["download", "upload"] } else { ["ingress", "egress"] };
        names[side]
    }
}

impl Rule {
    pub fn party(&self) -> Party<'_> {
        let Self { name, id, fields, treatment, conditions } = self;
        Party { name, id: *id, fields, treatment, direction: conditions.direction }
    }
}

impl Policy {
    pub fn subscriber(&self, index: usize) -> Party<'_> {
        let subscriber = &self.roster.subscribers[index];
        let Service { fields, treatment } = match self.exceptions.get(&index) {
            Some(exception) => &exception.service,
            None => &self.roster.services[subscriber.service],
        };
        Party {
            name: &subscriber.name,
            id: subscriber.id,
            fields,
            treatment,
            direction: Direction::Both,
        }
    }

    /// The rules in order, then the subscribers.
    pub fn parties(&self) -> impl Iterator<Item = Party<'_>> {
        let subscribers = (0..self.roster.subscribers.len()).map(|index| self.subscriber(index));
        self.rules.iter().map(|rule| rule.party()).chain(subscribers)
    }

    /// All that have accounts: the parties, then the pools.
    pub fn ids(&self) -> impl Iterator<Item = Id> {
        let (rules, subscribers) =
            (self.rules.iter().map(|it| it.id), self.roster.subscribers.iter().map(|it| it.id));
        rules.chain(subscribers).chain(self.pools.iter().map(Pool::id))
    }

    pub fn pool_index(&self, name: &str) -> Option<usize> {
        self.pools.iter().position(|pool| pool.name == name)
    }

    /// One of each that there is, and some more than once.
    pub fn treatments(&self) -> impl Iterator<Item = &Treatment> {
        let services =
            self.roster.services.iter().chain(self.exceptions.values().map(|it| &it.service));
        self.rules
            .iter()
            .map(|rule| &rule.treatment)
            .chain(services.map(|service| &service.treatment))
    }

    /// Whether it takes the programs that have pools, quotas and queues.
    pub fn is_staged(&self) -> bool {
        self.treatments().any(|it| it.plans[0].has(shaper_common::image::Plan::STAGED))
    }

    pub fn has_quotas(&self) -> bool {
        self.treatments().any(|treatment| treatment.extras.quota.is_some())
    }

    /// Whether any rule or subscriber can delay a packet that goes this way on the interface.
    pub fn delays_at(&self, interface: &str, egress: bool) -> bool {
        let rules =
            self.rules.iter().filter(|rule| rule.treatment.delays()).map(|rule| &rule.conditions);
        let subscribers_delay = self.treatments().skip(self.rules.len()).any(Treatment::delays);
        rules
            .into_iter()
            .any(|it| it.direction.includes(egress) && it.interfaces.include(interface))
            || (subscribers_delay
                && self.roster.tables.iter().any(|table| table.interfaces().include(interface)))
    }

    /// A setting in which `other` differs, and that a running daemon cannot change.
    pub fn fixed_difference(&self, other: &Self) -> Option<&'static str> {
        let (ours, theirs) = (self.settings, other.settings);
        let differences = [
            ("max_flows", ours.max_flows != theirs.max_flows),
            ("max_quota_keys", ours.max_quota_keys != theirs.max_quota_keys),
            ("metrics", ours.metrics != theirs.metrics),
            ("[fleet]", self.fleet.is_some() != other.fleet.is_some()),
        ];
        differences.into_iter().find(|it| it.1).map(|it| it.0)
    }

    pub fn rule_index(&self, name: &str) -> Option<usize> {
        self.rules.iter().position(|rule| rule.name == name)
    }

    pub fn party(&self, name: &str) -> Result<Party<'_>, Problems> {
        let subscriber = self.roster.index_of(name).map(|index| self.subscriber(index));
        subscriber.or_else(|| Some(self.rules[self.rule_index(name)?].party())).ok_or_else(|| {
            let hint = suggest(name, self.parties().map(|party| party.name));
            Problems::of(format!("no rule or subscriber is named `{name}`; {hint}"))
        })
    }

    /// The first entry that an interface's name matches.
    pub fn interface(&self, name: &str) -> Option<&Interface> {
        self.interfaces.iter().find(|interface| interface.name.matches(name))
    }

    /// Whether any rule or subscriber can match a packet that goes this way on the interface.
    pub fn looks_at(&self, interface: &str, egress: bool) -> bool {
        self.roster.tables.iter().any(|table| table.interfaces().include(interface))
            || self.rules.iter().any(|rule| {
                rule.conditions.direction.includes(egress)
                    && rule.conditions.interfaces.include(interface)
            })
    }

    pub fn reads_vlans(&self) -> bool {
        self.rules.iter().any(|rule| {
            rule.fields.vlan.is_some() || rule.treatment.scope.parts.contains(&values::Per::Vlan)
        })
    }
}
