//! Warns of rules and subscribers that no packet can reach.

use std::sync::Arc;

use shaper_common::abi::compiled_policy::axis;

use crate::policy::{
    compile::classifier::Classifier,
    model::{
        policy::Policy,
        rule::Rule,
        subscribers::{Subscriber, SubscriberFile},
    },
    syntax::{
        problems::{Place, Problems},
        ranges::{FAMILIES, Ranges, extent},
        values::Direction,
    },
};

/// A rule that hides one subscriber tends to hide thousands.
const MOST_SUBSCRIBERS_NAMED: usize = 10;

fn message(kind: &str, name: &str, hider: &Rule) -> String {
    format!(
        "{kind} `{name}` is hidden: rule `{}` comes first and takes its packets; move or narrow that rule",
        hider.name
    )
}

/// `hiders` has the first of `rules` that hides `rule`, for each direction in which one does.
pub fn report(
    rule: &Rule,
    hiders: impl Iterator<Item = (Direction, usize)>,
    rules: &[Arc<Rule>],
    place: Place,
    problems: &mut Problems,
) {
    let (kind, hider) = match Vec::from_iter(hiders)[..] {
        [] => return,
        [(direction, hider)] if rule.conditions.direction == Direction::Both => {
            (format!("the {direction} of rule"), hider)
        }
        [(_, hider), ..] => ("rule".into(), hider),
    };
    problems.warn(place, message(&kind, &rule.name, &rules[hider]));
}

pub fn warn(policy: &Policy, place_of: impl Fn(&Rule) -> Place, problems: &mut Problems) {
    let conditions: Vec<_> = policy.rules.iter().map(|rule| rule.conditions.clone()).collect();
    let classifier = Classifier::build(&conditions, None);
    for (index, rule) in policy.rules.iter().enumerate() {
        let hiders = rule.conditions.each_way().filter_map(|way| {
            let mut earlier =
                classifier.candidates(way.terms.first()?).take_while(|other| *other < index);
            Some((way.direction, earlier.find(|other| conditions[*other].cover(&way))?))
        });
        report(rule, hiders, &policy.rules, place_of(rule), problems);
        let named = rule.conditions.interfaces.0.iter().flat_map(|globs| &globs.0);
        for glob in named.filter(|glob| glob.is_literal() && policy.interface(&glob.0).is_none()) {
            let name = &rule.name;
            problems.warn(
                place_of(rule),
                format!("rule `{name}`: no [[interface]] section names `{glob}`; add one"),
            );
        }
    }

    let roster = &policy.roster;
    for (number, table) in roster.tables.iter().enumerate() {
        let shadows = SIDES.map(|(side, end)| (side, Shadow::on(policy, table, end)));
        let own = roster.subscribers.iter().enumerate().filter(|(_, it)| it.table == number);
        let mut hidden = own.filter_map(|(index, subscriber)| {
            shadows.iter().find_map(|(side, shadows)| {
                let shadow = shadows.iter().find(|shadow| shadow.all.hides(subscriber))?;
                Some((index, side, shadow))
            })
        });
        for (index, side, shadow) in hidden.by_ref().take(MOST_SUBSCRIBERS_NAMED) {
            let subscriber = &roster.subscribers[index];
            let hider = shadow.rules.iter().find(|(_, own)| own.hides_part_of(subscriber));
            if let Some((hider, _)) = hider {
                let kind = format!("the {side} of subscriber");
                problems.warn(roster.place_of(index), message(&kind, &subscriber.name, hider));
            }
        }
        if let more @ 1.. = hidden.count() {
            problems
                .warn(Place::new(&table.path, None), format!("rules hide {more} more subscribers"));
        }
    }
}

const SIDES: [(&str, u32); 2] = [("download", axis::DST), ("upload", axis::SRC)];

/// The addresses at one end whose packets in one direction all go to rules.
struct Shadow<'a> {
    rules: Vec<(&'a Rule, Covered)>,
    all: Covered,
}

struct Covered([Ranges; FAMILIES]);

impl<'a> Shadow<'a> {
    /// For ingress and for egress: which of the two carries a download is not known.
    fn on(policy: &'a Policy, table: &SubscriberFile, end: u32) -> [Self; 2] {
        let axes = end as usize..end as usize + FAMILIES;
        let interfaces = table.interfaces();
        [false, true].map(|egress| {
            let mut rules = Vec::new();
            for rule in
                policy.rules.iter().filter(|rule| rule.conditions.interfaces.cover(&interfaces))
            {
                for term in
                    rule.conditions.terms.iter().filter(|term| term.takes_all(egress, axes.clone()))
                {
                    let ranges = |family: usize| match &term.0[axes.start + family] {
                        Some(ranges) => Ranges::clone(ranges),
                        None => Ranges::from_iter([(0, u128::MAX)]),
                    };
                    rules.push((&**rule, Covered(std::array::from_fn(ranges))));
                }
            }
            let all =
                |family: usize| rules.iter().flat_map(|(_, own)| own.0[family].iter()).collect();
            Self { all: Covered(std::array::from_fn(all)), rules }
        })
    }
}

impl Covered {
    fn hides(&self, subscriber: &Subscriber) -> bool {
        let mut extents = subscriber.addresses.iter().map(|net| extent(net.0));
        !subscriber.addresses.is_empty()
            && extents.all(|(family, range)| self.0[family].contains(range))
    }

    fn hides_part_of(&self, subscriber: &Subscriber) -> bool {
        let mut extents = subscriber.addresses.iter().map(|net| extent(net.0));
        extents.any(|(family, (first, _))| self.0[family].contains((first, first)))
    }
}
