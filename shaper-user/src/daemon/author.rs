//! Who has asked for a change, and what they may change.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use shaper_engine::report::tokens::Role;
use shaper_policy::{
    Policy,
    model::subject::{PLAN_PREFIX, Subject},
};

#[derive(Clone)]
pub enum Author {
    User(u32),
    Token(Holder),
    Fleet(Remote),
    Signal,
    /// The daemon itself, with the reason: what has expired or disappeared.
    Daemon(&'static str),
}

/// Where a change from the fleet comes from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Remote {
    /// The id of the command.
    pub command: String,
    /// The broker's name for whoever sent it.
    pub operator: Option<String>,
    /// When it was sent, if it has had to wait for this node.
    pub waiting_since: Option<Timestamp>,
}

/// Whoever has shown a token, or a session of one.
#[derive(Clone, Debug, Serialize)]
pub struct Holder {
    pub name: String,
    pub role: Role,
}

/// A request that its author's role does not allow.
#[derive(Debug)]
pub struct Forbidden(String);

impl Holder {
    /// `what` is the thing that needs the role.
    pub fn require(&self, needed: Role, what: &str) -> Result<(), Forbidden> {
        let Self { name, role } = self;
        let why = || format!("{what} needs the role `{needed}`, and token `{name}` has `{role}`");
        if *role >= needed { Ok(()) } else { Err(Forbidden(why())) }
    }
}

impl Author {
    pub fn remote(&self) -> Option<&Remote> {
        if let Self::Fleet(remote) = self { Some(remote) } else { None }
    }

    pub fn holder(&self) -> Option<&Holder> {
        if let Self::Token(holder) = self { Some(holder) } else { None }
    }

    pub fn require_admin(&self, what: &str) -> Result<(), Forbidden> {
        self.holder().map_or(Ok(()), |it| it.require(Role::Admin, what))
    }

    /// Only an admin changes what is not one subscriber. A name that nothing has is left to the change.
    pub fn require_right_to(&self, name: &str, policy: &Policy) -> Result<(), Forbidden> {
        let Err(forbidden) = self.require_admin("a change to a rule, a pool or a plan") else {
            return Ok(());
        };
        let entry = policy.find_entry(name).or_else(|| policy.sole_owner(name).ok().flatten());
        let is_other = entry.is_some_and(|it| it.is_unlisted || !it.id.is_subscriber());
        if is_other || means_pool_or_plan(name, policy) { Err(forbidden) } else { Ok(()) }
    }

    /// A subscriber hides the pool or the plan whose name it takes.
    pub fn require_right_to_name(&self, name: &str, policy: &Policy) -> Result<(), Forbidden> {
        match means_pool_or_plan(name, policy) {
            true => self.require_admin("a subscriber with the name of a pool or a plan"),
            false => Ok(()),
        }
    }
}

fn means_pool_or_plan(name: &str, policy: &Policy) -> bool {
    Subject::named(policy, name)
        .map_or(name.starts_with(PLAN_PREFIX), |it| matches!(it, Subject::Pool(_)))
}

impl fmt::Display for Author {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::User(user) => write!(f, "by user {user}"),
            Self::Token(Holder { name, .. }) => write!(f, "by token `{name}`"),
            Self::Fleet(Remote { operator, .. }) => {
                write!(f, "by {}, over the fleet", operator.as_deref().unwrap_or("somebody"))
            }
            Self::Signal => f.write_str("on SIGHUP"),
            Self::Daemon(why) => f.write_str(why),
        }
    }
}

impl fmt::Display for Forbidden {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Forbidden {}
