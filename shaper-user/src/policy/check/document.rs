//! Reads a policy file, and reports everything that is wrong with it in one go.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};
use toml::de::DeTable;

use super::hidden;
use crate::policy::{
    model::{
        fleet::Fleet,
        limits::{MAX_POOLS, MAX_RULES, MAX_SUBSCRIBER_FILES},
        policy::{Interface, Policy},
        pool::Pool,
        rule::Rule,
        settings::Settings,
        subscribers::{Roster, SubscriberFile, misplaced},
    },
    syntax::{
        fields::{anchored, is_on},
        files::{File, Files, LineIndex, Missing},
        problems::{Place, Problems},
        section::{self, Section},
        values::{FileName, Glob, Hook},
    },
};

/// The version of the file format, which a file may state.
const FORMAT_VERSION: u64 = 1;

/// A policy's text, with that of the files it names.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Source {
    /// Where relative paths start, and what messages call the policy.
    #[serde(default = "Source::unnamed")]
    pub path: PathBuf,
    pub text: Arc<File>,
    #[serde(default)]
    pub files: Files,
}

impl Source {
    fn unnamed() -> PathBuf {
        "policy.toml".into()
    }

    pub fn open(path: &Path) -> Result<Self, Problems> {
        let text = File::read(path).map_err(Problems::of)?;
        let path = std::path::absolute(path).map_err(|error| Problems::of(error.to_string()))?;
        Ok(Self { path, text, files: Files::default() })
    }

    /// A sound policy, with all that it takes to check it again without a disk.
    pub fn with_its_files(path: &Path) -> Result<Self, Problems> {
        let source = Self::open(path)?;
        Ok(Self { files: source.check(Missing::ReadFromDisk)?.0.files, ..source })
    }

    /// Gives the policy with its warnings, or its errors and warnings.
    pub fn check(&self, missing: Missing) -> Result<(Policy, Problems), Problems> {
        let mut reader = Reader {
            path: &self.path,
            lines: LineIndex::new(&self.text.text),
            missing,
            policy: Policy { files: self.files.clone(), ..Policy::default() },
            problems: Problems::default(),
            rule_lines: HashMap::new(),
        };
        let (root, errors) = DeTable::parse_recoverable(&self.text.text);
        for error in &errors {
            let span = error.span().unwrap_or_default();
            let (place, cure) =
                (reader.place(span.start), cure(error.message(), &self.text.text, span.start));
            if reader.problems.0.last().is_none_or(|last| last.place != place) {
                reader.problems.error(place, format!("{}{cure}", error.message()));
            }
        }
        // What follows a slip in the syntax may be misread, and its errors would mislead.
        if errors.is_empty() {
            reader.read(root.get_ref());
        }
        reader.problems.finish(reader.policy)
    }

    /// Checks a policy that is meant for many nodes, and gives it the settings of one.
    pub fn check_for_node(&self, running: &Policy) -> Result<(Policy, Problems), Problems> {
        let (policy, mut problems) = self.check(Missing::Refuse)?;
        let (root, _) = DeTable::parse_recoverable(&self.text.text);
        let same_settings =
            !root.get_ref().contains_key("daemon") || policy.settings == running.settings;
        // Without passwords, so that no answer tells whether one was guessed.
        let same_fleet = policy.fleet.is_none() || json!(policy.fleet) == json!(running.fleet);
        for (section, _) in
            [("daemon", same_settings), ("fleet", same_fleet)].iter().filter(|it| !it.1)
        {
            let cure =
                format!("the fleet cannot change a node's [{section}]: leave that section out");
            problems.error(Place::new(&self.path, None), cure);
        }
        problems.finish(Policy {
            settings: running.settings,
            fleet: running.fleet.clone(),
            ..policy
        })
    }
}

/// For the usual causes of a slip in the syntax at `offset`.
fn cure(complaint: &str, text: &str, offset: usize) -> String {
    const LOOKALIKES: [char; 7] = ['\u{a0}', '\u{202f}', '\u{200b}', '‘', '’', '“', '”'];
    let start = text.get(..offset).and_then(|before| before.rfind('\n')).map_or(0, |end| end + 1);
    let line = text[start..].lines().next().unwrap_or_default();
    if let Some(lookalike) = line.chars().find(|it| LOOKALIKES.contains(it)) {
        format!("; this line has U+{:04X}: type plain spaces and quotes", u32::from(lookalike))
    } else if complaint.contains("number") || complaint.contains("quoted") {
        r#"; text goes in quotes, as in rate = "10mbit""#.into()
    } else {
        String::new()
    }
}

struct Reader<'a> {
    path: &'a Path,
    lines: LineIndex,
    missing: Missing,
    policy: Policy,
    problems: Problems,
    rule_lines: HashMap<String, Option<usize>>,
}

impl Reader<'_> {
    fn read(&mut self, root: &DeTable) {
        let top = self.section(0, root, false);
        let keys = [
            "version",
            "daemon",
            "fleet",
            "interface",
            "pool",
            "rule",
            "subscribers",
            "subscriber",
        ];
        top.allow_only(&keys, &mut self.problems);
        if let Some((_, _, version)) =
            top.entries.iter().find(|it| it.0 == "version" && it.2 != FORMAT_VERSION)
        {
            let message = format!(
                "this shaper reads policies of version {FORMAT_VERSION}, not {version}: upgrade it"
            );
            return self.problems.error(top.place_of("version"), message);
        }
        for section in self.sections(root, "daemon") {
            self.policy.settings = Settings::read(&section, &mut self.problems);
        }
        for section in self.sections(root, "fleet") {
            let folder = self.folder().to_owned();
            self.policy.fleet = Fleet::read(&section, &folder, &mut self.problems);
        }
        for section in self.sections(root, "pool") {
            self.pool(&section);
        }
        let interfaces = self.sections(root, "interface");
        if interfaces.is_empty() {
            let cure = r#"the policy names no interface: add [[interface]] with name = "eth0""#;
            self.problems.error(Place::new(self.path, None), cure);
        }
        interfaces.iter().for_each(|section| self.interface(section));

        let (rules, tables) = (self.sections(root, "rule"), self.sections(root, "subscribers"));
        for (sections, limit, what) in
            [(&rules, MAX_RULES, "rules"), (&tables, MAX_SUBSCRIBER_FILES, "subscriber files")]
        {
            if let Some(excess) = sections.get(limit) {
                let message =
                    format!("there are {} {what}, over the limit of {limit}", sections.len());
                return self.problems.error(excess.place.clone(), message);
            }
        }
        let tables = tables.iter().filter_map(|section| self.table(section)).collect();
        self.policy.roster = Arc::new(Roster::read(tables, &mut self.problems));
        rules.iter().for_each(|section| self.rule(section));
        for section in self.sections(root, "subscriber") {
            self.exception(&section);
        }
        self.policy.forget_unused_files();
        for index in 0..self.policy.roster.subscribers.len() {
            if let Some((_, why)) = self.policy.subscribers_broken_reference(index) {
                self.problems.error(self.policy.roster.place_of(index), why);
            }
        }
        let place_of = |rule: &Rule| Place::new(self.path, self.rule_lines[&rule.name]);
        hidden::warn(&self.policy, place_of, &mut self.problems);
    }

    fn place(&self, offset: usize) -> Place {
        Place::new(self.path, Some(self.lines.line_of(offset)))
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(self.path)
    }

    fn section(&self, offset: usize, table: &DeTable, deep: bool) -> Section {
        let entries = table.iter().map(|(key, value)| {
            let is_scalar = !value.get_ref().is_array() && !value.get_ref().is_table();
            let json = if deep || is_scalar { section::json(value) } else { Json::Null };
            (key.get_ref().to_string(), self.lines.line_of(key.span().start), json)
        });
        Section { place: self.place(offset), entries: entries.collect() }
    }

    /// The tables under `key`, whether it was written with single or double brackets.
    fn sections(&mut self, root: &DeTable, key: &str) -> Vec<Section> {
        let Some(value) = root.get(key) else { return Vec::new() };
        let values = value.get_ref().as_array().map_or(std::slice::from_ref(value), |array| array);
        let mut sections = Vec::new();
        for value in values {
            match value.get_ref().as_table() {
                Some(table) => sections.push(self.section(value.span().start, table, true)),
                None => self.problems.error(
                    self.place(value.span().start),
                    format!("`{key}` is a section: start it with [[{key}]]"),
                ),
            }
        }
        sections
    }

    fn pool(&mut self, section: &Section) {
        let problems = &mut self.problems;
        section.allow_only(&["name", "rate", "capacity", "shed_on_cpu", "shed_on_flows"], problems);
        let (name, rate) = (section.name(problems), section.require("rate", problems));
        let (capacity, shed_on_cpu) =
            (section.get("capacity", problems), section.get("shed_on_cpu", problems));
        let shed_on_flows = section.get("shed_on_flows", problems);
        let (Some(name), Some(rate)) = (name, rate) else { return };
        if self.policy.pool_index(&name).is_some() || self.policy.pools.len() == MAX_POOLS {
            problems.error(
                section.place_of("name"),
                format!("pool `{name}`: the name is taken, or there are over {MAX_POOLS} pools"),
            );
        }
        let pool = Pool { name, rate, capacity, shed_on_cpu, shed_on_flows };
        if let Err((field, why)) = pool.size() {
            problems.error(section.place_of(field), format!("pool `{}`: {why}", pool.name));
        }
        self.policy.pools.push(pool);
    }

    fn interface(&mut self, section: &Section) {
        section.allow_only(&["name", "hook", "replace_qdisc"], &mut self.problems);
        let hook = section.get("hook", &mut self.problems).unwrap_or(Hook::Auto);
        let Some(name) = section.require::<Glob>("name", &mut self.problems) else { return };
        if let Some(earlier) =
            self.policy.interfaces.iter().find(|earlier| earlier.name.covers(&name))
        {
            let message = format!(
                "interface `{name}` has no effect: `{}` above it comes first",
                earlier.name
            );
            self.problems.warn(section.place_of("name"), message);
        }
        let replace_qdisc = is_on(section.get("replace_qdisc", &mut self.problems));
        self.policy.interfaces.push(Interface { name, hook, replace_qdisc });
    }

    fn rule(&mut self, section: &Section) {
        let name = section.name(&mut self.problems);
        let (mut fields, all_read) = section.fields("name", &mut self.problems);
        fields.anchor(self.folder());
        let Some(name) = name else { return };
        let namesake = self
            .rule_lines
            .insert(name.clone(), section.place.line)
            .map(|line| Place::new(self.path, line));
        let roster = &self.policy.roster;
        if let Some(other) = namesake.or_else(|| Some(roster.place_of(roster.index_of(&name)?))) {
            self.problems.error(
                section.place_of("name"),
                format!("the name `{name}` is taken, at {other}: choose another"),
            );
        }
        let mut found = Problems::default();
        let files = (&mut self.policy.files, self.missing);
        let rule = Rule::check(&name, fields, files, |field| section.place_of(field), &mut found);
        // A field that could not be read is not missing as well.
        found.0.retain(|problem| all_read || !problem.message.contains("needs `"));
        self.problems.0.extend(found.0);
        if let Some((field, why)) = rule
            .as_ref()
            .and_then(|it| self.policy.broken_reference(it.entry(), &it.conditions.interfaces))
        {
            self.problems.error(section.place_of(field), format!("rule `{name}`: {why}"));
        }
        self.policy.rules.extend(rule.filter(|_| all_read).map(Arc::new));
    }

    fn table(&mut self, section: &Section) -> Option<SubscriberFile> {
        let name = section.require::<FileName>("file", &mut self.problems);
        let (defaults, all_read) = section.fields("file", &mut self.problems);
        for (field, why) in misplaced(&defaults).filter(|(field, _)| *field != "interface") {
            self.problems.error(section.place_of(field), why);
        }
        let path = anchored(self.folder(), &name?.0);
        let file = self.policy.files.fetch(&path, self.missing);
        let file = file.map_err(|why| self.problems.error(section.place_of("file"), why)).ok()?;
        let interfaces = &self.policy.interfaces;
        if all_read && defaults.interface.is_none() && interfaces.len() > 1 {
            let risk = "a packet that crosses two of the interfaces is charged twice: name one with `interface`";
            self.problems.warn(section.place.clone(), risk);
        }
        Some(SubscriberFile { path, file, defaults })
    }

    fn exception(&mut self, section: &Section) {
        let name = section.name(&mut self.problems);
        let (fields, _) = section.fields("name", &mut self.problems);
        let Some(name) = name else { return };
        let Some(index) = self.policy.roster.index_of(&name) else {
            let message = format!(
                "no subscriber file has a row named `{name}`: add one, or remove this section"
            );
            return self.problems.error(section.place_of("name"), message);
        };
        if self.policy.exceptions.contains_key(&index) {
            self.problems.error(
                section.place_of("name"),
                format!("subscriber `{name}` has two sections: merge them"),
            );
        } else if let Err((field, why)) = self.policy.make_exception(index, fields) {
            self.problems.error(section.place_of(field), format!("subscriber `{name}`: {why}"));
        }
    }
}
