//! What an edit has done, and what its author is told.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};
use shaper_policy::syntax::{
    problems::{Place, Problems},
    quantity::Time,
};

use crate::state::desired::DesiredState;

/// One thing that an edit does. An edit with none changes nothing.
#[derive(Debug, PartialEq)]
pub enum Effect {
    /// A difference between the policies, in words.
    Policy(String),
    Lasts(Time),
    TemporaryEnded,
    /// A rule from `add --for` no longer ends.
    RuleStays(String),
    Confirmed,
    ContainerAdded(String),
    ContainerRemoved(String),
}

pub struct Edited {
    pub desired: DesiredState,
    pub effects: Vec<Effect>,
    pub warnings: Problems,
}

/// What a change has done, or would do, as the API tells it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    pub changed: bool,
    pub changes: Vec<String>,
    pub warnings: Problems,
    pub dry_run: bool,
    /// The time left to confirm this or an earlier change.
    pub confirm_within_seconds: Option<f64>,
}

impl fmt::Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Policy(difference) => difference.fmt(f),
            Self::Lasts(time) => write!(f, "this lasts for {time}"),
            Self::TemporaryEnded => f.write_str("a temporary change has ended"),
            Self::RuleStays(name) => write!(f, "rule `{name}` now stays for good"),
            Self::Confirmed => f.write_str("confirmed"),
            Self::ContainerAdded(name) => write!(f, "added container `{name}`"),
            Self::ContainerRemoved(name) => write!(f, "removed container `{name}`"),
        }
    }
}

impl Outcome {
    pub fn of(
        Edited { desired, effects, warnings }: &Edited,
        dry_run: bool,
        now: Duration,
    ) -> Self {
        Self {
            changed: !effects.is_empty(),
            changes: effects.iter().map(Effect::to_string).collect(),
            warnings: warnings.clone(),
            dry_run,
            confirm_within_seconds: desired.seconds_to_confirm(now).filter(|_| !dry_run),
        }
    }

    pub fn of_a_repeat() -> Self {
        let mut outcome = Self::default();
        outcome.warnings.note(Place::NOWHERE, "this command has come before");
        outcome
    }
}
