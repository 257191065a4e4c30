//! Warns of rules that take subscribers' packets, which their plans then never see.

use std::sync::{Arc, LazyLock};

use foldhash::{HashMap, HashSet};
use shaper_common::abi::{compiled_policy::axis, side::Direction};

use crate::{
    model::{conditions::Term, meta::Meta, roster::Roster, rule::Rule, subscribers::Origin},
    syntax::{
        problems::{Place, Problems, first_few},
        ranges::{FAMILIES, Ranges},
        values::Action,
    },
};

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
    // Rules with the same addresses are looked at only once.
    let mut known = HashMap::default();
    for rule in rules.iter().filter(|rule| rule.conditions.meta == Meta::default()) {
        let interfaces = &rule.conditions.interfaces;
        let files =
            Vec::from_iter(roster.tables.iter().map(|it| it.interfaces().overlap(interfaces)));
        let taken = taken(rule);
        let owners = || overridden(roster, &taken, &files);
        if !*known
            .entry((taken.clone(), files.clone()))
            .or_insert_with(|| owners().next().is_some())
        {
            warn_of_escape(roster, rule, &files, &place_of, problems);
            continue;
        }
        problems.warn_with(|| {
            let all = HashSet::from_iter(owners());
            let first = &roster.subscribers[*all.iter().min().expect("there is one")].name;
            let whom = match all.len() {
                1 => format!("1 subscriber, `{first}`"),
                count => format!("{count} subscribers, such as `{first}`"),
            };
            let why = "rules come first, and no plan limits the packets that they take";
            (place_of(rule), format!("rule `{}` overrides {whom}: {why}", rule.name))
        });
    }
}

pub fn note_ways_past_suspension(rules: &[Arc<Rule>], problems: &mut Problems) {
    const MOST_NAMED: usize = 5;
    let open =
        rules.iter().filter(|it| !it.config.drops() && it.conditions.meta == Meta::default());
    if let Some(names) = first_few(open, MOST_NAMED, |it| format!("`{}`", it.name)) {
        let text =
            format!("rules come first, so a suspension does not stop what these match: {names}");
        problems.note(Place::NOWHERE, text);
    }
}

/// What a sender can put into its packets at will.
const CHOSEN_BY_SENDERS: [&str; 11] = [
    "dscp",
    "sport",
    "dport",
    "port",
    "proto",
    "ttl",
    "length",
    "tcp_syn",
    "tcp_flags",
    "icmp_type",
    "fragment",
];

/// Warns of a rule that a subscriber can make any of its traffic match. One that names a remote
/// address is safe, since only traffic with that host gets out.
fn warn_of_escape(
    roster: &Roster,
    rule: &Rule,
    files: &[bool],
    place_of: impl Fn(&Rule) -> Place,
    problems: &mut Problems,
) {
    let entries = rule.fields.entries().into_iter();
    let chosen = entries.filter(|(key, value)| CHOSEN_BY_SENDERS.contains(key) && *value != false);
    let Some(keys) = first_few(chosen, usize::MAX, |(key, _)| format!("`{key}`")) else { return };
    let is_open = |term: &Term| {
        [axis::SRC, axis::DST].into_iter().all(|end| {
            let addresses = [&term.0[end as usize..][..FAMILIES]];
            overridden(roster, &addresses, files).next().is_some()
        })
    };
    if !rule.config.drops() && rule.conditions.terms.iter().any(is_open) {
        let risk = format!("lets subscribers out of their plans by {keys}, which they can choose");
        let advice = "also name the remote hosts, with `src`, `dst` or `addr`";
        problems.warn(place_of(rule), format!("rule `{}` {risk}: {advice}", rule.name));
    }
}

/// The addresses that a rule probably takes from subscribers by mistake: it matches all their
/// packets, or lets some through by address alone. A rule for a remote address is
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

/// The subscribers of these `files` that have one of the `taken` addresses, some more than once.
fn overridden(
    roster: &Roster,
    taken: &[TakenAddresses],
    files: &[bool],
) -> impl Iterator<Item = usize> {
    static ALL: LazyLock<Ranges> = LazyLock::new(|| Ranges::from_iter([(0, u128::MAX)]));
    let families = taken.iter().flat_map(|addresses| addresses.iter().enumerate());
    let owners = families.flat_map(move |(family, ranges)| {
        let ranges = ranges.as_deref().unwrap_or(&ALL).iter();
        ranges.flat_map(move |range| roster.owners_within(family, range))
    });
    owners.filter(|owner| {
        let subscriber = &roster.subscribers[*owner];
        files[subscriber.table] && subscriber.origin != Origin::Unlisted
    })
}
