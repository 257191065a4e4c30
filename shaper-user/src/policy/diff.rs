//! Says how one policy differs from another.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use serde_json::{Value as Json, json};

use super::{
    model::policy::{Policy, PolicyEntry},
    syntax::{fields::Fields, values::Net},
};

/// One sentence for each difference. There are none if the two policies mean the same.
pub fn between(old: &Policy, new: &Policy) -> Vec<String> {
    let mut changes = Vec::new();
    changes.extend(key_edits(&json!(old.settings), &json!(new.settings)));
    for pool in old.pools.iter().filter(|pool| new.pool_index(&pool.name).is_none()) {
        changes.push(format!("removed pool `{}`", pool.name));
    }
    for pool in new.pools.iter().filter(|pool| !old.pools.contains(pool)) {
        changes.push(match old.pool_index(&pool.name) {
            Some(index) => format!(
                "pool `{}`: {}",
                pool.name,
                key_edits(&json!(old.pools[index]), &json!(pool)).join(", ")
            ),
            None => format!("added pool `{}`", pool.name),
        });
    }
    if old.interfaces != new.interfaces {
        let list = |policy: &Policy| {
            Vec::from_iter(policy.interfaces.iter().map(|it| {
                format!(
                    "{} ({}{})",
                    it.name,
                    it.hook,
                    if it.replace_qdisc { ", replace_qdisc" } else { "" }
                )
            }))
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
                changes.extend(summary("rule", rule.entry(), &edits));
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

fn summary(kind: &str, entry: PolicyEntry, edits: &[String]) -> Option<String> {
    (!edits.is_empty()).then(|| format!("{kind} `{}`: {}", entry.name, edits.join(", ")))
}

fn field_edits(old: &Fields, new: &Fields) -> Vec<String> {
    if old == new {
        return Vec::new();
    }
    // A switch that is off is as good as none, unless it may be on by default.
    let [old, new] = [old, new].map(|fields| {
        let entries = fields.entries().into_iter();
        Json::from_iter(
            entries.filter(|(name, value)| *value != false || ["ecn", "early_drop"].contains(name)),
        )
    });
    key_edits(&old, &new)
}

/// The differences between two objects.
fn key_edits(old: &Json, new: &Json) -> Vec<String> {
    let keys = |object: &Json| {
        Vec::from_iter(object.as_object().into_iter().flat_map(|it| it.keys().cloned()))
    };
    let all =
        keys(old).into_iter().chain(keys(new).into_iter().filter(|key| old.get(key).is_none()));
    let shown = |object: &Json, key: &str| object.get(key).map_or("unset".into(), plain);
    all.filter(|key| old.get(key) != new.get(key))
        .map(|key| format!("{key} {} → {}", shown(old, &key), shown(new, &key)))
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
