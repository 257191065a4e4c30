//! Where a new rule goes among the others.

use std::sync::Arc;

use super::hidden::hiders;
use crate::{
    model::{conditions::Conditions, rule::Rule},
    syntax::{
        fields::Fields,
        problems::{Place, Problems, first_few},
        values::Action,
    },
};

const MOST_NAMED: usize = 10;

/// Puts `rule` last, but ahead of any that would hide it. One that drops goes ahead of every limit
/// that overlaps it instead, and behind the rules that pass. Gives its index.
pub fn insert(rules: &mut Vec<Arc<Rule>>, rule: Arc<Rule>) -> usize {
    let index = if rule.config.drops() {
        make_room_for_drop(rules, &rule)
    } else {
        hiders(rules, &rule).map(|(_, hider)| hider).min().unwrap_or(rules.len())
    };
    rules.insert(index, rule);
    index
}

fn make_room_for_drop(rules: &mut [Arc<Rule>], drop: &Rule) -> usize {
    let reach = reach(drop);
    let is_in_the_way = |rule: &Arc<Rule>| match rule.config.action {
        Action::Pass => false,
        _ if rule.config.drops() => hiders(std::slice::from_ref(rule), drop).next().is_some(),
        _ => self::reach(rule).overlap(&reach),
    };
    let Some(first) = rules.iter().position(is_in_the_way) else { return rules.len() };
    let mut index = first;
    // A later rule that passes moves up, if that changes the fate of no packet.
    for later in first..rules.len() {
        if passes(&rules[later]) {
            let own = self::reach(&rules[later]);
            let is_apart = |rule: &Arc<Rule>| !self::reach(rule).overlap(&own);
            if own.overlap(&reach) && rules[index..later].iter().all(is_apart) {
                rules[index..=later].rotate_right(1);
                index += 1;
            }
        }
    }
    index
}

/// If the rule at `index` drops, names the rules that let some of its packets through all the same,
/// and those that pass and no longer do.
pub fn warn_of_conflicts(rules: &[Arc<Rule>], index: usize, problems: &mut Problems) {
    let (earlier, drop, later) = (&rules[..index], &rules[index], &rules[index + 1..]);
    if !drop.config.drops() {
        return;
    }
    let name = &drop.name;
    let overlaps = |rule: &&Arc<Rule>| rule.conditions.overlap(&drop.conditions);
    if let Some(names) = listed(earlier.iter().filter(|it| !it.config.drops()).filter(overlaps)) {
        let message = format!("rule `{name}` does not drop what these take first: {names}");
        problems
            .warn(Place::NOWHERE, format!("{message}; add it with --before to go ahead of one"));
    }
    if let Some(names) = listed(later.iter().filter(|it| passes(it)).filter(overlaps)) {
        let message = format!("rule `{name}` also drops what these would pass after it: {names}");
        problems.warn(Place::NOWHERE, message);
    }
}

fn listed<'a>(rules: impl Iterator<Item = &'a Arc<Rule>>) -> Option<String> {
    first_few(rules, MOST_NAMED, |it| format!("`{}` ({})", it.name, it.config.action))
}

fn passes(rule: &Rule) -> bool {
    rule.config.action == Action::Pass
}

/// What a rule may come to match, since its lists may get any address later.
fn reach(rule: &Rule) -> Arc<Conditions> {
    if rule.fields.lists().next().is_none() {
        return rule.conditions.clone();
    }
    let Fields { src, dst, src_file, dst_file, .. } = &rule.fields;
    let fields = Fields {
        src: src.clone().filter(|_| src_file.is_none()),
        dst: dst.clone().filter(|_| dst_file.is_none()),
        ..rule.fields.clone()
    };
    Arc::new(Conditions::new(&fields, None, None))
}
