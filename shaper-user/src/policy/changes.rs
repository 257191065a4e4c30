//! Says how one policy differs from another.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use serde_json::Value as Json;

use super::{Party, Policy, fields::Fields, values::Net};

/// One sentence for each difference. There are none if the two policies mean the same.
pub fn between(old: &Policy, new: &Policy) -> Vec<String> {
    let mut changes = Vec::new();
    let (before, after) = (old.settings, new.settings);
    if before.max_flows != after.max_flows {
        changes.push(format!("max_flows: {} → {}", before.max_flows, after.max_flows));
    }
    if before.on_exit != after.on_exit {
        changes.push(format!("on_exit: {} → {}", before.on_exit, after.on_exit));
    }
    if old.interfaces != new.interfaces {
        let list = |policy: &Policy| {
            Vec::from_iter(policy.interfaces.iter().map(|it| format!("{} ({})", it.name, it.hook)))
                .join(", ")
        };
        changes.push(format!("interfaces: {} → {}", list(old), list(new)));
    }
    rules(old, new, &mut changes);
    subscribers(old, new, &mut changes);
    changes
}

fn rules(old: &Policy, new: &Policy, changes: &mut Vec<String>) {
    let known: HashMap<_, _> = old.rules.iter().map(|rule| (rule.id, rule)).collect();
    let kept: HashSet<_> = new.rules.iter().map(|rule| rule.id).collect();
    let removed = old.rules.iter().filter(|rule| !kept.contains(&rule.id));
    changes.extend(removed.map(|rule| format!("removed rule `{}`", rule.name)));
    for (index, rule) in new.rules.iter().enumerate() {
        let name = &rule.name;
        match known.get(&rule.id) {
            None => changes.push(match new.rules.get(index + 1) {
                Some(next) => format!("added rule `{name}` ahead of `{}`", next.name),
                None => format!("added rule `{name}` last"),
            }),
            Some(before) if Arc::ptr_eq(before, rule) => {}
            Some(before) => {
                let mut edits = field_edits(&before.fields, &rule.fields);
                if edits.is_empty() && before.conditions != rule.conditions {
                    edits.push("its list has other addresses".into());
                }
                changes.extend(summary("rule", rule.party(), &edits));
            }
        }
    }
    let order = old.rules.iter().map(|rule| rule.id).filter(|id| kept.contains(id));
    if !order.eq(new.rules.iter().map(|rule| rule.id).filter(|id| known.contains_key(id))) {
        changes.push("the rules are in another order".into());
    }
}

fn subscribers(old: &Policy, new: &Policy, changes: &mut Vec<String>) {
    let mut candidates: Vec<_> =
        old.exceptions.keys().chain(new.exceptions.keys()).copied().collect();
    if old.roster.tables != new.roster.tables {
        let removed =
            old.roster.subscribers.iter().filter(|it| new.roster.index_of(&it.name).is_none());
        changes.extend(removed.map(|it| format!("removed subscriber `{}`", it.name)));
        candidates = (0..new.roster.subscribers.len()).collect();
        let paths =
            |policy: &Policy| Vec::from_iter(policy.roster.tables.iter().map(|it| it.path.clone()));
        if paths(old) != paths(new) {
            changes.push("subscribers come from other files".into());
        }
    }
    candidates.sort_unstable();
    candidates.dedup();
    for index in candidates {
        let after = new.subscriber(index);
        let Some(old_index) = old.roster.index_of(after.name) else {
            changes.push(format!("added subscriber `{}`", after.name));
            continue;
        };
        let mut edits = field_edits(old.subscriber(old_index).fields, after.fields);
        let [had, has] = [(old, old_index), (new, index)]
            .map(|(it, index)| &it.roster.subscribers[index].addresses);
        if had != has {
            let list = |nets: &[Net]| Vec::from_iter(nets.iter().map(Net::to_string)).join(" ");
            edits.push(format!("addresses {} → {}", list(had), list(has)));
        }
        changes.extend(summary("subscriber", after, &edits));
    }
}

fn summary(kind: &str, party: Party, edits: &[String]) -> Option<String> {
    (!edits.is_empty()).then(|| format!("{kind} `{}`: {}", party.name, edits.join(", ")))
}

fn field_edits(old: &Fields, new: &Fields) -> Vec<String> {
    if old == new {
        return Vec::new();
    }
    let (old, new) = (old.entries(), new.entries());
    // A switch that is off is as good as none.
    let shown = |entries: &[(&str, Json)], name: &str| {
        let value = entries.iter().find(|(key, value)| *key == name && *value != false);
        value.map_or("unset".into(), |(_, value)| plain(value))
    };
    let names = super::fields::DEFINITIONS.iter().map(|definition| definition.name);
    let pairs = names.map(|name| (name, shown(&old, name), shown(&new, name)));
    pairs
        .filter(|(_, old, new)| old != new)
        .map(|(name, old, new)| format!("{name} {old} → {new}"))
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
