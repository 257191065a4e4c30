//! Warns of rules that no packet can reach.

use std::sync::Arc;

use crate::{
    compile::classifier::Classifier,
    model::{conditions::Conditions, policy::Policy, rule::Rule},
    syntax::{
        problems::{Place, Problems},
        values::Directions,
    },
};

pub fn warn_of_all(policy: &Policy, place_of: impl Fn(&Rule) -> Place, problems: &mut Problems) {
    let conditions: Vec<_> = policy.rules.iter().map(|rule| rule.conditions.clone()).collect();
    let classifier = Classifier::build(&conditions, None);
    for (index, rule) in policy.rules.iter().enumerate() {
        let hiders = rule.conditions.each_way().filter_map(|way| {
            let mut earlier =
                classifier.candidates(way.terms.first()?).take_while(|other| *other < index);
            Some((way.direction, earlier.find(|other| conditions[*other].cover(&way))?))
        });
        report(rule, hiders, &policy.rules, place_of(rule), problems);
    }
}

/// Warns if the rule at `index` is hidden, and of the later rules that it hides.
pub fn warn_around(rules: &[Arc<Rule>], index: usize, problems: &mut Problems) {
    let rule = &rules[index];
    report(rule, hiders(&rules[..index], rule), rules, Place::NOWHERE, problems);
    for later in rules[index + 1..].iter().filter(|it| it.conditions.overlap(&rule.conditions)) {
        let ways = hiders(&rules[index..=index], later).map(|(direction, _)| (direction, index));
        report(later, ways, rules, Place::NOWHERE, problems);
    }
}

/// For each direction in which `rule` is hidden, the first of `rules` that hides it.
pub fn hiders(rules: &[Arc<Rule>], rule: &Rule) -> impl Iterator<Item = (Directions, usize)> {
    let first = |way: Conditions| {
        Some((way.direction, rules.iter().position(|it| it.conditions.cover(&way))?))
    };
    rule.conditions.each_way().filter_map(first)
}

fn report(
    rule: &Rule,
    hiders: impl Iterator<Item = (Directions, usize)>,
    rules: &[Arc<Rule>],
    place: Place,
    problems: &mut Problems,
) {
    let (part, hider) = match Vec::from_iter(hiders)[..] {
        [] => return,
        [(direction, hider)] if rule.conditions.direction == Directions::Both => {
            (format!("the {direction} of "), hider)
        }
        [(_, hider), ..] => (String::new(), hider),
    };
    let (name, hider) = (&rule.name, &rules[hider].name);
    let cause = format!("rule `{hider}` comes first and takes its packets");
    problems
        .warn(place, format!("{part}rule `{name}` is hidden: {cause}; move or narrow that rule"));
}
