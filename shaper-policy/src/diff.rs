//! How one policy differs from another, in a sentence for each difference.

use std::{ops::Range, ptr, sync::Arc};

use foldhash::{HashMap, HashSet};
use serde_json::{Value as Json, json};

use super::{
    model::{
        interface::Interface,
        policy::Policy,
        roster::Roster,
        service::Service,
        subscribers::{Subscriber, SubscriberFile},
    },
    syntax::{fields::Fields, values::Net},
};

/// There are none if the two policies mean the same.
pub fn between(old: &Policy, new: &Policy) -> Vec<String> {
    let mut found = key_changes(&json!(old.settings), &json!(new.settings));
    pools(old, new, &mut found);
    if old.interfaces != new.interfaces {
        let [old, new] = [old, new]
            .map(|it| Vec::from_iter(it.interfaces.iter().map(Interface::to_string)).join(", "));
        found.push(format!("interfaces: {old} → {new}"));
    }
    plans(old, new, &mut found);
    rules(old, new, &mut found);
    subscribers(old, new, &mut found);
    found
}

fn pools(old: &Policy, new: &Policy, found: &mut Vec<String>) {
    let removed = old.pools.iter().filter(|pool| new.pool_index(&pool.name).is_none());
    found.extend(removed.map(|pool| format!("removed pool `{}`", pool.name)));
    for pool in new.pools.iter() {
        match old.pool_index(&pool.name).map(|index| &old.pools[index]) {
            None => found.push(format!("added pool `{}`", pool.name)),
            Some(before) if before.fields == pool.fields => {}
            Some(before) => {
                let keys = key_changes(&json!(before), &json!(pool));
                found.push(format!("pool `{}`: {}", pool.name, keys.join(", ")));
            }
        }
    }
}

fn plans(old: &Policy, new: &Policy, found: &mut Vec<String>) {
    let removed = old.plans.keys().filter(|name| !new.plans.contains_key(*name));
    found.extend(removed.map(|name| format!("removed plan `{name}`")));
    for (name, fields) in new.plans.iter() {
        match old.plans.get(name).map(|before| field_changes(before, fields)) {
            None => found.push(format!("added plan `{name}`")),
            Some(keys) if keys.is_empty() => {}
            Some(keys) => found.push(format!("plan `{name}`: {}", keys.join(", "))),
        }
    }
    if old.schedules != new.schedules {
        found.push("the schedules have changed".into());
    }
    if old.while_suspended != new.while_suspended {
        found.push("suspended subscribers may reach other addresses".into());
    }
}

/// It leaves out what a change of their plan has done to all who have that.
fn service_changes([old, new]: [(&Policy, &Service); 2]) -> Vec<String> {
    let in_force = field_changes(&old.1.fields, &new.1.fields);
    let plan = new.1.fields.plan.as_ref().or(old.1.fields.plan.as_ref());
    if plan.is_none_or(|it| old.0.plans.get(&it.0) == new.0.plans.get(&it.0))
        && !in_force.is_empty()
    {
        return in_force;
    }
    let [old, new] =
        [old, new].map(|(policy, it)| it.written.or(&policy.roster.tables[it.table].defaults));
    let stated = field_changes(&old, &new);
    if stated.is_empty() || in_force.is_empty() { stated } else { in_force }
}

fn rules(old: &Policy, new: &Policy, found: &mut Vec<String>) {
    let known: HashMap<_, _> = old.rules.iter().map(|rule| (rule.id, rule)).collect();
    let kept: HashSet<_> = new.rules.iter().map(|rule| rule.id).collect();
    let removed = old.rules.iter().filter(|rule| !kept.contains(&rule.id));
    found.extend(removed.map(|rule| format!("removed rule `{}`", rule.name)));
    for (index, rule) in new.rules.iter().enumerate() {
        let name = &rule.name;
        match known.get(&rule.id) {
            None => found.push(match new.rules.get(index + 1) {
                Some(next) => format!("added rule `{name}` ahead of `{}`", next.name),
                None => format!("added rule `{name}` last"),
            }),
            Some(before) if Arc::ptr_eq(before, rule) => {}
            Some(before) => {
                let keys = field_changes(&before.fields, &rule.fields);
                if !keys.is_empty() {
                    found.push(format!("rule `{name}`: {}", keys.join(", ")));
                } else if before.conditions != rule.conditions {
                    found.push(format!("rule `{name}`: its list has other addresses"));
                }
            }
        }
    }
    let order = old.rules.iter().map(|rule| rule.id).filter(|id| kept.contains(id));
    if !order.eq(new.rules.iter().map(|rule| rule.id).filter(|id| known.contains_key(id))) {
        found.push("the rules are in another order".into());
    }
}

fn subscribers(old: &Policy, new: &Policy, found: &mut Vec<String>) {
    let (before, [had, has]) = (found.len(), unshared(&old.roster, &new.roster));
    let removed =
        old.roster.subscribers[had].iter().filter(|it| new.roster.index_of(&it.name).is_none());
    found.extend(removed.map(|it| format!("removed subscriber `{}`", it.name)));
    let tables = [old, new].map(|it| &it.roster.tables);
    let [old_paths, new_paths] = tables.map(|it| it.iter().flat_map(SubscriberFile::paths));
    if !old_paths.eq(new_paths) {
        found.push("subscribers come from other files".into());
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
            found.push(format!("added subscriber `{}`", after.name));
            continue;
        };
        let services = [(old, old.service(old_index)), (new, new.service(index))];
        let changes = known.entry(services.map(|it| ptr::from_ref(it.1)));
        let mut keys = changes.or_insert_with(|| service_changes(services)).clone();
        keys.extend(row_changes(
            &old.roster.subscribers[old_index],
            &new.roster.subscribers[index],
        ));
        if !keys.is_empty() {
            found.push(format!("subscriber `{}`: {}", after.name, keys.join(", ")));
        }
    }
    let [had, has] =
        tables.map(|all| all.iter().map(|it| &it.defaults).filter(|it| **it != Fields::default()));
    // Other defaults are a difference even if no present subscriber is affected.
    if found.len() == before && !had.eq(has) {
        found.push("[[subscribers]] has other defaults".into());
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

fn row_changes(old: &Subscriber, new: &Subscriber) -> Vec<String> {
    if (&old.addresses, &old.circuit, &old.devices) == (&new.addresses, &new.circuit, &new.devices)
    {
        return Vec::new();
    }
    let [old, new] = [old, new].map(|it| {
        let addresses = Vec::from_iter(it.addresses.iter().map(Net::to_string)).join(" ");
        let devices = (!it.devices.is_empty()).then_some(&it.devices);
        json!({"addresses": addresses, "circuit_name": it.circuit, "devices": devices})
    });
    key_changes(&old, &new)
}

fn field_changes(old: &Fields, new: &Fields) -> Vec<String> {
    if ptr::eq(old, new) || old == new {
        return Vec::new();
    }
    // A switch that is off is as good as none, unless it may be on by default.
    let [old, new] = [old, new].map(|fields| {
        let entries = fields.entries().into_iter();
        Json::from_iter(entries.filter(|(name, value)| {
            *value != false
                || ["ecn", "early_drop", "fair", "clamp_window", "measure"].contains(name)
        }))
    });
    key_changes(&old, &new)
}

/// The differences between two objects, such as `rate 1 Mbit/s → unset`.
fn key_changes(old: &Json, new: &Json) -> Vec<String> {
    let [had, has] = [old, new].map(|it| it.as_object().into_iter().flat_map(|it| it.keys()));
    let shown = |value: &Json| if value.is_null() { "unset".into() } else { plain(value) };
    had.chain(has.filter(|key| old.get(key).is_none()))
        .filter(|key| old[key] != new[key])
        .map(|key| format!("{key} {} → {}", shown(&old[key]), shown(&new[key])))
        .collect()
}

/// A value with no quotes or brackets.
pub fn plain(value: &Json) -> String {
    match value {
        Json::String(text) => text.clone(),
        Json::Array(items) => Vec::from_iter(items.iter().map(plain)).join(","),
        other => other.to_string(),
    }
}
