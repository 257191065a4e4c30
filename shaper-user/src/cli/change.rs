//! The commands that change the running policy.

use std::path::PathBuf;

use anyhow::Result;
use hyper::Method;
use shaper_engine::text::duration;
use shaper_policy::{
    Source, refuse,
    syntax::{problems::Problems, quantity::Time},
};

use super::{
    flags::{PoolFlags, RuleFlags},
    global::Global,
    output::{lines, say_all},
};
use crate::{
    api::{ChangeQuery, Failure, client::Request},
    daemon::outcome::Outcome,
};

const MOST_CHANGES_SHOWN: usize = 50;

#[derive(clap::Subcommand)]
pub enum Change {
    /// Change a rule, a subscriber, a plan or a pool, live
    Set {
        /// Its name, or a subscriber's address, MAC or whole circuit name; the rule of `shaper run IFACE` is `default`. Write plan:NAME for a plan, and pool:NAME if a rule or a subscriber has a pool's name
        #[arg(value_name = "NAME")]
        rule: String,
        /// Undo the change after this time
        #[arg(long = "for", value_name = "TIME")]
        lasts: Option<Time>,
        #[command(flatten)]
        safety: SafetyFlags,
        #[command(flatten)]
        flags: RuleFlags,
        #[command(flatten)]
        pool_flags: PoolFlags,
    },
    /// Add a rule; it goes last, but ahead of any rule that would take all its packets
    Add {
        /// A name for it
        rule: String,
        /// Put it ahead of this rule
        #[arg(long, value_name = "RULE")]
        before: Option<String>,
        /// Remove it again after this time
        #[arg(long = "for", value_name = "TIME")]
        lasts: Option<Time>,
        #[command(flatten)]
        safety: SafetyFlags,
        #[command(flatten)]
        flags: RuleFlags,
    },
    /// Remove a rule
    Remove {
        /// Its name, as `shaper status` lists it
        rule: String,
        #[command(flatten)]
        safety: SafetyFlags,
    },
    /// Replace the running policy with a file's, and keep the live changes to subscribers
    Apply {
        /// The policy, in TOML
        file: PathBuf,
        #[command(flatten)]
        flags: ApplyFlags,
    },
    /// Keep the changes that were made with --confirm-within
    Confirm,
}

#[derive(clap::Args)]
pub struct SafetyFlags {
    /// Say what would change, and change nothing
    #[arg(long, help_heading = "Safety")]
    dry_run: bool,
    /// Undo the change unless `shaper confirm` follows within this time
    #[arg(long, value_name = "TIME", help_heading = "Safety")]
    confirm_within: Option<Time>,
}

#[derive(clap::Args)]
pub struct ApplyFlags {
    /// Apply it even if it removes more than a fifth of the subscribers
    #[arg(long)]
    force: bool,
    /// End all live changes to subscribers and plans, so that only the files count
    #[arg(long)]
    discard_live: bool,
    #[command(flatten)]
    safety: SafetyFlags,
}

impl ApplyFlags {
    pub fn request(self, source: &Source) -> Result<Request> {
        let Self { force, discard_live, safety } = self;
        Request::new(Method::PUT, "policy")
            .query(&ChangeQuery { force, discard_live, ..safety.query() })?
            .body(source)
    }
}

impl SafetyFlags {
    pub fn query(self) -> ChangeQuery {
        ChangeQuery {
            dry_run: self.dry_run,
            confirm_within: self.confirm_within,
            ..ChangeQuery::default()
        }
    }
}

impl Change {
    pub fn run(self, global: &Global) -> Result<()> {
        let is_reload = matches!(&self, Self::Apply { flags, .. } if !flags.safety.dry_run);
        let request = self.request().inspect_err(|error| {
            if is_reload {
                // With no daemon there is nobody to tell, and the refusal is what matters.
                let told = Request::new(Method::PUT, "policy/refusal").body(&Failure::from(error));
                told.and_then(|request| global.ask::<Outcome>(request)).ok();
            }
        });
        send(request?, global)
    }

    pub fn request(self) -> Result<Request> {
        let rule = |method, name: &str| {
            shaper_policy::syntax::values::check_name(name).map_err(Problems::of)?;
            anyhow::Ok(Request::new(method, "rules").named(name))
        };
        match self {
            Self::Set { rule: name, lasts, safety, flags, pool_flags } => {
                let mut body = flags.body()?;
                pool_flags.add_to(&mut body.fields)?;
                if body.fields.0.is_empty() {
                    refuse!("nothing to set: give a flag, such as --rate 10mbit");
                }
                rule(Method::PATCH, &name)?
                    .query(&ChangeQuery { lasts, ..safety.query() })?
                    .body(&body)
            }
            Self::Add { rule: name, before, lasts, safety, flags } => rule(Method::PUT, &name)?
                .query(&ChangeQuery { before, lasts, ..safety.query() })?
                .body(&flags.body()?),
            Self::Remove { rule: name, safety } => {
                rule(Method::DELETE, &name)?.query(&safety.query())
            }
            Self::Apply { file, flags } => flags.request(&Source::with_its_files(&file)?),
            Self::Confirm => Ok(Request::new(Method::POST, "confirm")),
        }
    }
}

/// Asks for a change, and tells what came of it.
pub fn send(request: Request, global: &Global) -> Result<()> {
    let outcome: Outcome = global.ask(request)?;
    say_all(&outcome.warnings);
    global.report(&outcome, describe)
}

pub fn describe(outcome: &Outcome) -> String {
    lines(sentences(outcome, MOST_CHANGES_SHOWN))
}

pub fn sentences(outcome: &Outcome, most_changes: usize) -> Vec<String> {
    let mut said = Vec::from_iter(outcome.changes.iter().take(most_changes).cloned());
    if let Some(more @ 1..) = outcome.changes.len().checked_sub(most_changes) {
        said.push(format!("and {more} more, which --json lists"));
    }
    match (outcome.changed, outcome.dry_run) {
        (false, _) => said.push("no change".into()),
        (true, true) => said.push("(a dry run: nothing has changed)".into()),
        (true, false) => {}
    }
    let warning = |seconds| {
        format!("the policy goes back unless `confirm` follows within {}", duration(seconds))
    };
    said.extend(outcome.confirm_within_seconds.map(warning));
    said
}
