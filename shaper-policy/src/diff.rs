//! How one policy differs from another. Each difference prints as one sentence.

use std::{fmt, ops::Range, ptr, sync::Arc};

use foldhash::{HashMap, HashSet};
use serde_json::{Value as Json, json};

use super::{
    model::{
        interface::Interface,
        policy::Policy,
        roster::Roster,
        subject::Kind,
        subscribers::{Subscriber, SubscriberFile},
    },
    syntax::{fields::Fields, values::Net},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Difference {
    Setting(KeyChange),
    Interfaces {
        old: Vec<Interface>,
        new: Vec<Interface>,
    },
    /// `ahead_of` is `None` for a rule that was added last.
    RuleAdded {
        name: String,
        ahead_of: Option<String>,
    },
    /// Of a pool or a subscriber, whose place does not matter.
    Added(Kind, String),
    Removed(Kind, String),
    Changed(Kind, String, Vec<KeyChange>),
    /// The rule is written the same, and a file that it names has other addresses.
    List {
        rule: String,
    },
    RuleOrder,
    SubscriberFiles,
    /// The defaults of `[[subscribers]]` differ, though no present subscriber is affected.
    SubscriberDefaults,
}

/// A key's values as a policy file has them, with `None` for unset.
#[derive(Clone, Debug, PartialEq)]
pub struct KeyChange {
    pub key: String,
    pub old: Option<Json>,
    pub new: Option<Json>,
}

/// There are none if the two policies mean the same.
pub fn between(old: &Policy, new: &Policy) -> Vec<Difference> {
    let settings = key_changes(&json!(old.settings), &json!(new.settings));
    let mut found = Vec::from_iter(settings.into_iter().map(Difference::Setting));
    pools(old, new, &mut found);
    if old.interfaces != new.interfaces {
        let (old, new) = (old.interfaces.clone(), new.interfaces.clone());
        found.push(Difference::Interfaces { old, new });
    }
    rules(old, new, &mut found);
    subscribers(old, new, &mut found);
    found
}

fn pools(old: &Policy, new: &Policy, found: &mut Vec<Difference>) {
    let removed = old.pools.iter().filter(|pool| new.pool_index(&pool.name).is_none());
    found.extend(removed.map(|pool| Difference::Removed(Kind::Pool, pool.name.clone())));
    for pool in new.pools.iter() {
        match old.pool_index(&pool.name).map(|index| &old.pools[index]) {
            None => found.push(Difference::Added(Kind::Pool, pool.name.clone())),
            Some(before) if before.fields == pool.fields => {}
            Some(before) => {
                let keys = key_changes(&json!(before), &json!(pool));
                found.push(Difference::Changed(Kind::Pool, pool.name.clone(), keys));
            }
        }
    }
}

fn rules(old: &Policy, new: &Policy, found: &mut Vec<Difference>) {
    let known: HashMap<_, _> = old.rules.iter().map(|rule| (rule.id, rule)).collect();
    let kept: HashSet<_> = new.rules.iter().map(|rule| rule.id).collect();
    let removed = old.rules.iter().filter(|rule| !kept.contains(&rule.id));
    found.extend(removed.map(|rule| Difference::Removed(Kind::Rule, rule.name.clone())));
    for (index, rule) in new.rules.iter().enumerate() {
        match known.get(&rule.id) {
            None => found.push(Difference::RuleAdded {
                name: rule.name.clone(),
                ahead_of: new.rules.get(index + 1).map(|next| next.name.clone()),
            }),
            Some(before) if Arc::ptr_eq(before, rule) => {}
            Some(before) => {
                let keys = field_changes(&before.fields, &rule.fields);
                if !keys.is_empty() {
                    found.push(Difference::Changed(Kind::Rule, rule.name.clone(), keys));
                } else if before.conditions != rule.conditions {
                    found.push(Difference::List { rule: rule.name.clone() });
                }
            }
        }
    }
    let order = old.rules.iter().map(|rule| rule.id).filter(|id| kept.contains(id));
    if !order.eq(new.rules.iter().map(|rule| rule.id).filter(|id| known.contains_key(id))) {
        found.push(Difference::RuleOrder);
    }
}

fn subscribers(old: &Policy, new: &Policy, found: &mut Vec<Difference>) {
    let (before, [had, has]) = (found.len(), unshared(&old.roster, &new.roster));
    let removed =
        old.roster.subscribers[had].iter().filter(|it| new.roster.index_of(&it.name).is_none());
    found.extend(removed.map(|it| Difference::Removed(Kind::Subscriber, it.name.to_string())));
    let [old_tables, new_tables] = [old, new].map(|it| it.roster.tables.iter());
    if !old_tables
        .clone()
        .flat_map(SubscriberFile::paths)
        .eq(new_tables.clone().flat_map(SubscriberFile::paths))
    {
        found.push(Difference::SubscriberFiles);
    }
    let excepted = old
        .exceptions
        .keys()
        .filter_map(|it| new.roster.index_of(&old.roster.subscribers[*it].name));
    let mut candidates = Vec::from_iter(has.chain(excepted).chain(new.exceptions.keys().copied()));
    candidates.sort_unstable();
    candidates.dedup();
    // Most subscribers share their fields with many others.
    let mut known = HashMap::default();
    for index in candidates {
        let after = new.subscriber(index);
        let Some(old_index) = old.roster.index_of(after.name) else {
            found.push(Difference::Added(Kind::Subscriber, after.name.into()));
            continue;
        };
        let fields = [old.subscriber(old_index).fields, after.fields];
        let changes = known.entry(fields.map(ptr::from_ref));
        let mut keys = changes.or_insert_with(|| field_changes(fields[0], fields[1])).clone();
        keys.extend(row_changes(
            &old.roster.subscribers[old_index],
            &new.roster.subscribers[index],
        ));
        if !keys.is_empty() {
            found.push(Difference::Changed(Kind::Subscriber, after.name.into(), keys));
        }
    }
    let [had, has] = [old_tables, new_tables]
        .map(|tables| tables.map(|it| &it.defaults).filter(|it| **it != Fields::default()));
    if found.len() == before && !had.eq(has) {
        found.push(Difference::SubscriberDefaults);
    }
}

/// The part of each roster that may differ: all but their common start and their common end.
fn unshared(old: &Roster, new: &Roster) -> [Range<usize>; 2] {
    let is_shared = |(old, new): &(&Arc<Subscriber>, &Arc<Subscriber>)| Arc::ptr_eq(old, new);
    let (old, new) = (&old.subscribers, &new.subscribers);
    let start = old.iter().zip(new).take_while(is_shared).count();
    let end =
        old[start..].iter().rev().zip(new[start..].iter().rev()).take_while(is_shared).count();
    [old, new].map(|all| start..all.len() - end)
}

fn row_changes(old: &Subscriber, new: &Subscriber) -> impl Iterator<Item = KeyChange> {
    let change = |key: &str, cell: fn(&Subscriber) -> Option<Json>| KeyChange {
        key: key.into(),
        old: cell(old),
        new: cell(new),
    };
    let addresses = |it: &Subscriber| {
        Some(Vec::from_iter(it.addresses.iter().map(Net::to_string)).join(" ").into())
    };
    let circuit = |it: &Subscriber| it.circuit.as_deref().map(Json::from);
    let addresses = (old.addresses != new.addresses).then(|| change("addresses", addresses));
    addresses
        .into_iter()
        .chain((old.circuit != new.circuit).then(|| change("circuit_name", circuit)))
}

fn field_changes(old: &Fields, new: &Fields) -> Vec<KeyChange> {
    if ptr::eq(old, new) || old == new {
        return Vec::new();
    }
    // A switch that is off is as good as none, unless it may be on by default.
    let [old, new] = [old, new].map(|fields| {
        let entries = fields.entries().into_iter();
        Json::from_iter(entries.filter(|(name, value)| {
            *value != false || ["ecn", "early_drop", "fair"].contains(name)
        }))
    });
    key_changes(&old, &new)
}

/// The differences between two objects.
fn key_changes(old: &Json, new: &Json) -> Vec<KeyChange> {
    let [had, has] = [old, new].map(|it| it.as_object().into_iter().flat_map(|it| it.keys()));
    had.chain(has.filter(|key| old.get(key).is_none()))
        .filter(|key| old.get(key) != new.get(key))
        .map(|key| KeyChange {
            key: key.clone(),
            old: old.get(key).cloned(),
            new: new.get(key).cloned(),
        })
        .collect()
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Setting(key) => key.fmt(f),
            Self::Interfaces { old, new } => {
                let [old, new] = [old, new]
                    .map(|it| Vec::from_iter(it.iter().map(Interface::to_string)).join(", "));
                write!(f, "interfaces: {old} → {new}")
            }
            Self::RuleAdded { name, ahead_of: Some(next) } => {
                write!(f, "added rule `{name}` ahead of `{next}`")
            }
            Self::RuleAdded { name, ahead_of: None } => write!(f, "added rule `{name}` last"),
            Self::Added(kind, name) => write!(f, "added {kind} `{name}`"),
            Self::Removed(kind, name) => write!(f, "removed {kind} `{name}`"),
            Self::Changed(kind, name, keys) => {
                let keys = Vec::from_iter(keys.iter().map(KeyChange::to_string));
                write!(f, "{kind} `{name}`: {}", keys.join(", "))
            }
            Self::List { rule } => write!(f, "rule `{rule}`: its list has other addresses"),
            Self::RuleOrder => f.write_str("the rules are in another order"),
            Self::SubscriberFiles => f.write_str("subscribers come from other files"),
            Self::SubscriberDefaults => f.write_str("[[subscribers]] has other defaults"),
        }
    }
}

impl fmt::Display for KeyChange {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [old, new] = [&self.old, &self.new].map(|it| it.as_ref().map_or("unset".into(), plain));
        write!(f, "{} {old} → {new}", self.key)
    }
}

/// A value with no quotes or brackets.
pub fn plain(value: &Json) -> String {
    match value {
        Json::String(text) => text.clone(),
        Json::Array(items) => Vec::from_iter(items.iter().map(plain)).join(","),
        other => other.to_string(),
    }
}
