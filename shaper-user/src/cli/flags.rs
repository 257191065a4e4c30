//! A flag for each field of a rule.

use std::path::Path;

use anyhow::Result;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, ValueHint};
use serde_json::Value as Json;
use shaper_policy::{
    Interface, Policy,
    check::intent::RULE_OF_FLAGS,
    model::{pool::PoolFields, settings::Settings},
    refuse,
    syntax::{
        fields::{ALIASES, DEFINITIONS, Definition, Fields, Patch, Role},
        files::{Files, Missing},
        problems::Problems,
        tunnel,
        tunnel::Tunnel,
        values::{Action, Directions, List, Per, Shape, Switch},
    },
};

use super::total::TotalFlags;
use crate::api::RuleBody;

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
        Role::Scope if field.name.starts_with("adapt") => "On a link whose speed changes",
        Role::Scope => "Which buckets",
        Role::Action if field.name.starts_with("quota") => "Quota",
        Role::Action if ["pool", "priority", "weight", "min_rate"].contains(&field.name) => {
            "Within a pool"
        }
        Role::Action => "What happens to the packets",
        Role::Ban => "Automatic bans",
        Role::Plan => "For a subscriber or a plan",
        Role::Subscriber => "For a subscriber, a pool or a whole link",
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
        command
            .args(DEFINITIONS.iter().flat_map(arguments))
            .arg(unset.help("Put a field back to its default, as in --unset capacity"))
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
            if !PoolFields::NAMES.contains(&name) {
                Fields::default().set(name, &Json::Null).map_err(Problems::of)?;
            }
            if patch.0.insert(name.into(), Json::Null).is_some_and(|value| !value.is_null()) {
                return Err(both_set_and_unset(name).into());
            }
        }
        Ok(RuleBody { files, fields: patch })
    }
}

/// Turns `--download` and `--upload` into a rule that shapes a whole link.
fn for_a_link(
    mut fields: Fields,
    lack_of_fq: impl FnOnce() -> Option<&'static str>,
) -> Result<Fields, Problems> {
    let (direction, rate, egress_rate) = match (fields.download.take(), fields.upload.take()) {
        (None, None) => return Ok(fields),
        (rate, None) => (Directions::Ingress, rate, None),
        (None, rate) => (Directions::Egress, rate, None),
        (download, upload) => (Directions::Both, download, upload),
    };
    if fields.rate.is_some() || fields.egress_rate.is_some() || fields.direction.is_some() {
        let others = "--rate, --egress-rate and --direction";
        refuse!("--download and --upload take the place of {others}: leave those out");
    }
    let action = fields.action.unwrap_or_else(|| match lack_of_fq() {
        Some(lack) => {
            super::output::say(format!("warning: {lack}, so the link is policed and not delayed"));
            Action::Police
        }
        None => Action::Delay,
    });
    Ok(fields.or(&Fields {
        direction: Some(direction),
        per: Some(List(vec![Per::All])),
        action: Some(action),
        rate,
        egress_rate,
        fair: Some(Switch(true)),
        ..Fields::default()
    }))
}

/// The flags that `run` and `simulate` take in place of a policy file.
#[derive(Args)]
pub struct PolicyFlags {
    /// Match the packets inside these tunnels: vxlan, geneve, gre, ipip, gtp; another port as in vxlan:8472
    #[arg(
        long,
        value_name = "KINDS",
        value_delimiter = ',',
        conflicts_with = "config",
        help_heading = "On each interface"
    )]
    tunnels: Vec<Tunnel>,
    #[command(flatten)]
    rule: RuleFlags,
    #[command(flatten)]
    total: TotalFlags,
}

impl PolicyFlags {
    fn has_rule(&self) -> bool {
        !(self.rule.given.0.is_empty() && self.rule.unset.is_empty() && self.total.is_empty())
    }

    /// The policy of `--config`, which no rule flag may come with.
    pub fn policy_from(&self, file: &Path) -> Result<Policy> {
        self.refuse_beside_file()?;
        Ok(policy_from(file)?)
    }

    pub fn refuse_beside_file(&self) -> Result<(), Problems> {
        if self.has_rule() {
            refuse!("rule flags do not go with --config: put them in the file");
        }
        Ok(())
    }

    /// A policy with these flags as its one rule.
    /// `lack_of_fq` tells why the host cannot delay, if it cannot.
    pub fn policy(
        &self,
        mut interfaces: Vec<Interface>,
        settings: Settings,
        lack_of_fq: impl FnOnce() -> Option<&'static str>,
    ) -> Result<Policy> {
        tunnel::check_ports(&self.tunnels).map_err(Problems::of)?;
        interfaces.iter_mut().for_each(|it| it.tunnels.clone_from(&self.tunnels));
        if !self.has_rule() {
            let advice = "give a flag such as --rate 10mbit, or a policy file with --config";
            refuse!("the rule needs `rate`: {advice}");
        }
        let RuleBody { files, fields } = self.rule.body()?;
        let fields = fields.applied_to(&Fields::default()).map_err(Problems::of)?;
        let mut policy = Policy { interfaces, settings, ..Policy::default() };
        let fields = for_a_link(self.total.add_pool(fields, &mut policy)?, lack_of_fq)?;
        let (policy, warnings) = policy.add(RULE_OF_FLAGS, fields, None, &files)?;
        super::output::say_all(&warnings);
        Ok(policy)
    }
}

/// The keys that only pools have.
#[derive(Args)]
#[command(next_help_heading = "For a pool")]
pub struct PoolFlags {
    /// The pool that this one is a member of
    #[arg(long, value_name = "POOL")]
    parent: Option<String>,
    /// Shed load as the CPUs get busy: 70,95 starts at 70% and is at its fullest at 95%
    #[arg(long, value_name = "FROM,TO")]
    shed_on_cpu: Option<String>,
    /// Shed load likewise as the number of active flows grows
    #[arg(long, value_name = "FROM,TO")]
    shed_on_flows: Option<String>,
    /// The most SYNs that a defended pool challenges [default: 250kpps]
    #[arg(long, value_name = "RATE")]
    challenge_rate: Option<String>,
    /// Serve proven traffic first under a flood [off: --no-defend]
    #[arg(long)]
    defend: bool,
    #[arg(long, hide = true, conflicts_with = "defend")]
    no_defend: bool,
    /// Make its rate a limit for the whole fleet [off: --no-shared]
    #[arg(long)]
    shared: bool,
    #[arg(long, hide = true, conflicts_with = "shared")]
    no_shared: bool,
}

impl PoolFlags {
    /// Checks each value.
    pub fn add_to(self, Patch(patch): &mut Patch) -> Result<(), Problems> {
        let Self {
            parent,
            shed_on_cpu,
            shed_on_flows,
            challenge_rate,
            defend,
            no_defend,
            shared,
            no_shared,
        } = self;
        let switch = |on: bool, off: bool| (on || off).then(|| on.to_string());
        let flags = [
            ("parent", parent),
            ("shed_on_cpu", shed_on_cpu),
            ("shed_on_flows", shed_on_flows),
            ("challenge_rate", challenge_rate),
            ("defend", switch(defend, no_defend)),
            ("shared", switch(shared, no_shared)),
        ];
        for (name, value) in flags.into_iter().filter_map(|(name, it)| Some((name, it?.into()))) {
            PoolFields::default().set(name, &value).map_err(Problems::of)?;
            if patch.insert(name.into(), value).is_some() {
                return Err(both_set_and_unset(name));
            }
        }
        Ok(())
    }
}

fn both_set_and_unset(name: &str) -> Problems {
    Problems::of(format!("`{name}` is both set and unset: choose one"))
}

/// Reads a policy file, and says what it warns of.
pub fn policy_from(file: &Path) -> Result<Policy, Problems> {
    let (policy, warnings) = shaper_policy::Source::open(file)?.check(Missing::ReadFromDisk)?;
    super::output::say_all(&warnings);
    Ok(policy)
}
