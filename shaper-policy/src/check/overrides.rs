//! Warns of rules that take subscribers' packets, which their plans then never see.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use shaper_common::abi::{compiled_policy::axis, side::Direction};

use crate::{
    model::{conditions::Term, meta::Meta, roster::Roster, rule::Rule, subscribers::Origin},
    syntax::{
        problems::{Place, Problems},
        ranges::{FAMILIES, Ranges},
        values::Action,
    },
};

/// Counting takes a pass over the subscribers, so this many rules are named at most.
const MOST_RULES: usize = 100;

/// The addresses of each family that a rule takes, or `None` for all.
type TakenAddresses<'a> = &'a [Option<Arc<Ranges>>];

pub fn warn(
    roster: &Roster,
    rules: &[Arc<Rule>],
    place_of: impl Fn(&Rule) -> Place,
    problems: &mut Problems,
) {
    if roster.subscribers.is_empty() {
        return;
    }
    // Rules with the same addresses are counted only once.
    let mut known = HashMap::default();
    let rules = rules.iter().filter(|rule| rule.conditions.meta == Meta::default());
    let overriding = rules.filter_map(|rule| {
        let interfaces = &rule.conditions.interfaces;
        let files =
            Vec::from_iter(roster.tables.iter().map(|it| it.interfaces().overlap(interfaces)));
        let count = known
            .entry((taken(rule), files))
            .or_insert_with_key(|(taken, files)| overridden(roster, taken, files));
        Some((rule, (*count)?))
    });
    for (rule, (count, first)) in overriding.take(MOST_RULES) {
        let first = &roster.subscribers[first].name;
        let whom = match count {
            1 => format!("1 subscriber, `{first}`"),
            _ => format!("{count} subscribers, such as `{first}`"),
        };
        let message = format!(
            "rule `{}` overrides {whom}: rules come first, and no plan limits the packets that they take",
            rule.name
        );
        problems.warn(place_of(rule), message);
    }
}

/// The addresses that a rule probably takes from subscribers by mistake: it matches all their
/// packets, or lets some through by address alone. A rule for one port or for a remote address is
/// meant to cut across the plans.
fn taken(rule: &Rule) -> Vec<TakenAddresses<'_>> {
    let axes = |end: u32| end as usize..end as usize + FAMILIES;
    let takes = |term: &Term, end, other_end| {
        let names = |end| term.0[axes(end)].iter().any(Option::is_some);
        Direction::BOTH.into_iter().any(|direction| term.takes_all(direction, axes(end)))
            || (names(end) && !names(other_end) && rule.config.action != Action::Drop)
    };
    let mut taken = Vec::new();
    for (end, other_end) in [(axis::SRC, axis::DST), (axis::DST, axis::SRC)] {
        let terms = rule.conditions.terms.iter().filter(|term| takes(term, end, other_end));
        taken.extend(terms.map(|term| &term.0[axes(end)]));
    }
    taken.dedup();
    taken
}

/// How many subscribers of these `files` have one of the `taken` addresses, and the first of them.
fn overridden(roster: &Roster, taken: &[TakenAddresses], files: &[bool]) -> Option<(usize, usize)> {
    let (mut found, all) = (HashSet::default(), Ranges::from_iter([(0, u128::MAX)]));
    for (family, ranges) in taken.iter().flat_map(|addresses| addresses.iter().enumerate()) {
        for range in ranges.as_deref().unwrap_or(&all).iter() {
            let owners = roster.owners_within(family, range);
            found.extend(owners.filter(|owner| {
                let subscriber = &roster.subscribers[*owner];
                files[subscriber.table] && subscriber.origin != Origin::Unlisted
            }));
        }
    }
    Some((found.len(), *found.iter().min()?))
}
