//! A flag for each field of a rule.

use std::path::Path;

use anyhow::Result;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, ValueHint};
use serde_json::Value as Json;

use crate::{
    api::RuleBody,
    policy::{
        Interface, Policy,
        model::settings::Settings,
        syntax::{
            fields::{ALIASES, DEFINITIONS, Definition, Fields, Patch, Role},
            files::{Files, Missing},
            problems::Problems,
            values::Shape,
        },
    },
};

#[derive(Clone, Debug, Default)]
pub struct RuleFlags {
    given: Patch,
    unset: Vec<String>,
}

fn flag(field: &str) -> String {
    field.replace('_', "-")
}

fn negation(field: &str) -> String {
    format!("no-{}", flag(field))
}

fn arguments(field: &Definition) -> Vec<Arg> {
    let heading = match field.role {
        Role::Condition => "Which packets",
        Role::Scope => "Which buckets",
        Role::Action => "What happens to them",
        Role::Subscriber => "For a subscriber",
    };
    let aliases =
        ALIASES.iter().filter(|(_, meant)| *meant == field.name).map(|(alias, _)| flag(alias));
    let argument = Arg::new(field.name)
        .long(flag(field.name))
        .visible_aliases(aliases)
        .help(field.help)
        .help_heading(heading);
    // A negative quantity gets its own error, not one about an unknown flag.
    let valued = argument.clone().value_name(field.placeholder).allow_hyphen_values(true);
    match field.shape {
        Shape::Single => vec![valued],
        Shape::List => vec![valued.action(ArgAction::Append)],
        Shape::Path => vec![valued.value_hint(ValueHint::FilePath)],
        Shape::Switch => {
            let off = Arg::new(negation(field.name))
                .long(negation(field.name))
                .conflicts_with(field.name)
                .hide(true);
            let help = format!("{} [off: --{}]", field.help, negation(field.name));
            vec![argument.help(help).action(ArgAction::SetTrue), off.action(ArgAction::SetTrue)]
        }
    }
}

impl Args for RuleFlags {
    fn augment_args(command: Command) -> Command {
        let unset = Arg::new("unset")
            .long("unset")
            .value_name("FIELD")
            .action(ArgAction::Append)
            .value_delimiter(',');
        command.args(DEFINITIONS.iter().flat_map(arguments)).arg(unset.help("Clear a field"))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for RuleFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let values = |id: &str| matches.get_many::<String>(id).into_iter().flatten().cloned();
        let value = |field: &Definition| match field.shape {
            Shape::Switch if matches.get_flag(&negation(field.name)) => Some(false.into()),
            Shape::Switch => matches.get_flag(field.name).then_some(true.into()),
            Shape::List => matches.contains_id(field.name).then(|| values(field.name).collect()),
            Shape::Single | Shape::Path => values(field.name).next().map(Json::from),
        };
        let given = DEFINITIONS.iter().filter_map(|field| Some((field.name.into(), value(field)?)));
        Ok(Self { given: Patch(given.collect()), unset: values("unset").collect() })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

impl RuleFlags {
    pub fn is_empty(&self) -> bool {
        self.given.0.is_empty() && self.unset.is_empty()
    }

    /// Checks each value, and reads the lists that are named.
    pub fn body(&self) -> Result<RuleBody> {
        let mut fields = self.given.applied_to(&Fields::default()).map_err(Problems::of)?;
        if fields.lists().next().is_some() {
            fields.anchor(&std::path::absolute(Path::new("."))?);
        }
        let mut files = Files::default();
        for list in fields.lists() {
            files.fetch(list, Missing::ReadFromDisk).map_err(Problems::of)?;
        }
        let mut patch = Patch(fields.into());
        for name in self.unset.iter().map(|name| name.replace('-', "_")) {
            let name =
                ALIASES.iter().find(|(alias, _)| *alias == name).map_or(&*name, |(_, meant)| meant);
            Fields::default().set(name, &Json::Null).map_err(Problems::of)?;
            if patch.0.insert(name.into(), Json::Null).is_some_and(|value| !value.is_null()) {
                return Err(
                    Problems::of(format!("`{name}` is both set and unset: choose one")).into()
                );
            }
        }
        Ok(RuleBody { files, fields: patch })
    }

    /// A policy with these flags as its one rule.
    pub fn policy(&self, interfaces: Vec<Interface>, settings: Settings) -> Result<Policy> {
        let RuleBody { files, fields } = self.body()?;
        let fields = fields.applied_to(&Fields::default()).map_err(Problems::of)?;
        let (policy, warnings) = Policy { interfaces, settings, ..Policy::default() }
            .add("default", fields, None, &files)?;
        super::output::say_all(&warnings);
        Ok(policy)
    }
}

/// Reads a policy file, and says what it warns of.
pub fn policy_from(file: &Path) -> Result<Policy> {
    let (policy, warnings) = crate::policy::Source::open(file)?.check(Missing::ReadFromDisk)?;
    super::output::say_all(&warnings);
    Ok(policy)
}

pub fn refuse_beside_config(flags: &RuleFlags) -> Result<(), Problems> {
    if flags.is_empty() {
        Ok(())
    } else {
        Err(Problems::of("rule flags do not go with --config: put them in the file"))
    }
}
