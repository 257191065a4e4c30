//! Makes a policy of the sections of a file.

use std::{path::Path, sync::Arc};

use foldhash::HashMap;

use super::{
    hidden, nodes, overrides, plans, pools,
    references::{self, References},
    schedules,
    shares::{self, ShareRequest},
    subscribers::{Places, SubscriberReader},
};
use crate::{
    model::{
        fleet::Fleet,
        interface::Interface,
        limits::{
            MAX_PLANS, MAX_POOLS, MAX_RULES, MAX_SCHEDULES, MAX_SUBSCRIBER_FILES, MAX_SUBSCRIBERS,
        },
        policy::Policy,
        rule::{ListSource, Rule},
        settings::Settings,
    },
    syntax::{
        fields::Fields,
        files::{Missing, Provenance},
        problems::{Place, Problems},
        section::Section,
        sections::{Kind, Sections},
        values::Glob,
    },
};

pub const KINDS: [Kind; 10] = [
    ("daemon", MAX_RULES),
    ("fleet", MAX_RULES),
    ("interface", MAX_SUBSCRIBERS),
    ("pool", MAX_POOLS),
    ("plan", MAX_PLANS),
    ("schedule", MAX_SCHEDULES),
    ("suspension", 1),
    ("rule", MAX_RULES),
    ("subscribers", MAX_SUBSCRIBER_FILES),
    ("subscriber", MAX_SUBSCRIBERS),
];

pub struct Reader<'a> {
    path: &'a Path,
    missing: Missing,
    provenance: Provenance,
    policy: Policy,
    problems: Problems,
    rule_lines: HashMap<String, Option<usize>>,
}

impl<'a> Reader<'a> {
    pub fn new(
        path: &'a Path,
        missing: Missing,
        provenance: Provenance,
        policy: Policy,
        problems: Problems,
    ) -> Self {
        Self { path, missing, provenance, policy, problems, rule_lines: HashMap::default() }
    }

    pub fn read(mut self, mut sections: Sections) -> Result<(Policy, Problems), Problems> {
        // A policy for containers needs no interface. An empty or truncated file must not pass for
        // one.
        let is_for_containers = (sections.has("daemon") || sections.has("pool"))
            && !["rule", "subscribers", "subscriber"].iter().any(|kind| sections.has(kind));
        self.each(&sections.take("daemon"), |reader, section| {
            reader.policy.settings = Settings::read(section, &mut reader.problems);
        });
        self.each(&sections.take("fleet"), |reader, section| {
            reader.policy.fleet = Fleet::read(section, reader.folder(), &mut reader.problems);
        });
        let interfaces = sections.take("interface");
        if interfaces.is_empty() && !is_for_containers {
            let advice = r#"the policy names no interface: add [[interface]] with name = "eth0""#;
            self.problems.error(Place::new(self.path, None), advice);
        }
        self.each(&interfaces, |reader, section| {
            reader.policy.interfaces.extend(Interface::read(section, &mut reader.problems));
        });

        let plans = sections.take("plan");
        self.each(&plans, |reader, it| plans::read(it, &mut reader.policy, &mut reader.problems));
        self.each(&sections.take("suspension"), |reader, section| {
            plans::read_suspension(section, &mut reader.policy, &mut reader.problems);
        });
        let (tables, source) = (sections.take("subscribers"), (self.folder(), self.missing));
        let subscribers =
            SubscriberReader::new(&tables, source, &mut self.policy, &mut self.problems);
        let tables = subscribers.tables.iter().map(|(table, _)| table);
        let pools =
            nodes::join(sections.take("pool"), tables, &mut self.policy, &mut self.problems);
        let pools = pools::read(&pools, &mut self.policy, &mut self.problems);
        self.check_pools(&pools);
        let singles = sections.take("subscriber");
        let places =
            subscribers.read(&singles, self.provenance, &mut self.policy, &mut self.problems);
        self.each(&sections.take("rule"), |reader, section| reader.rule(section, &places));
        self.policy.forget_unused_files();
        plans::check_pools(&plans, &self.policy, &mut self.problems);
        schedules::read(&sections.take("schedule"), &mut self.policy, &mut self.problems);
        let (roster, mut references) =
            (&self.policy.roster, References::of(&self.policy, self.provenance));
        for index in 0..roster.subscribers.len() {
            references.check_subscriber(index, || places.of(roster, index), &mut self.problems);
        }
        if self.provenance == Provenance::New {
            references::check_size(&self.policy, Place::new(self.path, None), &mut self.problems);
            // These take the longest, and a policy that is refused can do without them.
            if self.problems.error_count() == 0 {
                self.warn_of_idle_interfaces(&interfaces);
                self.warn_of_rules();
                let place_of = |pool: usize| pools[pool].place.clone();
                shares::warn_of_overcommitment(
                    &self.policy,
                    |_| true,
                    place_of,
                    &mut self.problems,
                );
            }
        }
        self.problems.finish(self.policy)
    }

    fn each(&mut self, sections: &[Section], read: impl Fn(&mut Self, &Section)) {
        for section in sections {
            if self.problems.are_too_many() {
                return;
            }
            read(self, section);
        }
    }

    fn warn_of_idle_interfaces(&mut self, sections: &[Section]) {
        let (mut literals, mut patterns) = (HashMap::default(), Vec::<&Glob>::new());
        for (Interface { name, .. }, section) in self.policy.interfaces.iter().zip(sections) {
            let pattern = patterns.iter().find(|earlier| earlier.covers(name));
            if let Some(earlier) = literals.get(&name.0).or(pattern) {
                let message =
                    format!("interface `{name}` has no effect: `{earlier}` above it comes first");
                self.problems.warn(section.place_of("name"), message);
            } else if name.is_literal() {
                literals.insert(&name.0, name);
            } else {
                patterns.push(name);
            }
        }
    }

    fn warn_of_rules(&mut self) {
        let (policy, problems) = (&self.policy, &mut self.problems);
        let place_of = |rule: &Rule| Place::new(self.path, self.rule_lines[&rule.name]);
        hidden::warn_of_all(policy, place_of, problems);
        overrides::warn(&policy.roster, &policy.rules, place_of, problems);
        if !policy.while_suspended.is_empty() || policy.action_configs().any(|it| it.is_suspended())
        {
            overrides::note_ways_past_suspension(&policy.rules, problems);
        }
        for rule in &policy.rules {
            references::warn_of_unknown_interfaces(policy, rule, &place_of(rule), problems);
        }
    }

    fn folder(&self) -> &'a Path {
        self.path.parent().unwrap_or(self.path)
    }

    fn check_pools(&mut self, sections: &[&Section]) {
        let mut references = References::of(&self.policy, self.provenance);
        for (pool, section) in self.policy.pools.iter().zip(sections) {
            references.check_request(
                &ShareRequest::of_pool(pool),
                |key| section.place_of(key),
                &mut self.problems,
            );
        }
    }

    fn rule(&mut self, section: &Section, places: &Places) {
        let name = section.name(&mut self.problems);
        let mut fields = Fields::default();
        let all_read = section.read_named(|key, json| fields.set(key, json), &mut self.problems);
        fields.anchor(self.folder());
        let Some(name) = name else { return };
        let namesake = self
            .rule_lines
            .insert(name.clone(), section.place.line)
            .map(|line| Place::new(self.path, line));
        let roster = &self.policy.roster;
        if let Some(other) = namesake.or_else(|| Some(places.of(roster, roster.index_of(&name)?))) {
            self.problems.error(
                section.place_of("name"),
                format!("the name `{name}` is taken, at {other}: choose another"),
            );
        }
        let mut found = Problems::default();

        let (files, lists) = (&mut self.policy.files, &mut self.policy.lists);
        let source =
            ListSource { files, lists, missing: self.missing, provenance: self.provenance };
        let place_of = |field: &str| section.place_of(field);
        let rule = Rule::check(&name, fields, source, place_of, &mut found);
        // Do not report a field as missing if it only failed to parse.
        found.0.retain(|problem| all_read || !problem.message.contains("needs `"));
        self.problems.absorb(found);
        if let Some(rule) = &rule {
            References::of(&self.policy, self.provenance).check_rule(
                rule,
                place_of,
                &mut self.problems,
            );
        }
        self.policy.rules.extend(rule.filter(|_| all_read).map(Arc::new));
    }
}
