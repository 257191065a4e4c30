//! What `show` and `usage` mean by a name or an address.

use serde::{Deserialize, Serialize};
use shaper_common::abi::{compiled_policy::axis, id::Id};

use crate::policy::{
    Policy, PolicyEntry,
    model::conditions::Term,
    syntax::{
        problems::{Problems, suggest},
        ranges::extent,
        values::Net,
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Subscriber,
    Rule,
    Pool,
}

impl Kind {
    pub fn of(id: Id) -> Self {
        match id {
            _ if id.is_subscriber() => Self::Subscriber,
            _ if id.is_rule() => Self::Rule,
            _ => Self::Pool,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Subscriber => "subscriber",
            Self::Rule => "rule",
            Self::Pool => "pool",
        }
    }
}

#[derive(Clone, Copy)]
pub enum Subject<'a> {
    /// With the address by which it was asked for.
    Entry(PolicyEntry<'a>, Option<Net>),
    Pool(usize),
}

/// All that a name can stand for, the likeliest first. They need not be in the policy.
pub fn ids_named(name: &str) -> impl Iterator<Item = Id> + use<> {
    let prefixed = name.strip_prefix("pool:").map(Id::of_pool);
    [Some(Id::of_subscriber(name)), Some(Id::of_rule(name)), prefixed, Some(Id::of_pool(name))]
        .into_iter()
        .flatten()
}

impl<'a> Subject<'a> {
    pub fn find(policy: &'a Policy, text: &str) -> Result<Self, Problems> {
        Self::named(policy, text).map_or_else(|| Self::addressed(policy, text), Ok)
    }

    pub fn named(policy: &'a Policy, name: &str) -> Option<Self> {
        ids_named(name).find_map(|id| {
            let entry = match Kind::of(id) {
                Kind::Subscriber => policy.subscriber(policy.roster.index_of_id(id)?),
                Kind::Rule => policy.rules.iter().find(|it| it.id == id)?.entry(),
                Kind::Pool => {
                    return policy.pools.iter().position(|it| it.id() == id).map(Self::Pool);
                }
            };
            Some(Self::Entry(entry, None))
        })
    }

    /// The subscriber that has the address, or else the first rule that names it.
    pub fn addressed(policy: &'a Policy, text: &str) -> Result<Self, Problems> {
        let Some(net) = Net::parse(text) else {
            let pools = policy.pools.iter().map(|pool| pool.name.as_str());
            let hint = suggest(text, policy.entries().map(|entry| entry.name).chain(pools));
            return Err(Problems::of(format!(
                "no subscriber, rule or pool is named `{text}`; {hint}"
            )));
        };
        let (family, range) = extent(net.0);
        let mut owners = policy.roster.owners_within(family, range).map(|it| policy.subscriber(it));
        if let Some(first) = owners.next() {
            return match owners.find(|it| it.id != first.id) {
                None => Ok(Self::Entry(first, Some(net))),
                Some(second) => Err(Problems::of(format!(
                    "{net} has addresses of `{}` and of `{}`: give one address or a name",
                    first.name, second.name
                ))),
            };
        }
        let names_it = |term: &Term| {
            let ends = [axis::SRC, axis::DST].map(|end| &term.0[end as usize + family]);
            ends.into_iter().flatten().any(|ranges| ranges.contains(range))
        };
        let rule = policy.rules.iter().find(|it| it.conditions.terms.iter().any(names_it));
        rule.map(|rule| Self::Entry(rule.entry(), Some(net))).ok_or_else(|| {
            Problems::of(format!(
                "no subscriber has {net}, and no rule names it; `shaper explain` tells what becomes of its packets"
            ))
        })
    }

    pub fn id(self, policy: &Policy) -> Id {
        match self {
            Self::Entry(entry, _) => entry.id,
            Self::Pool(index) => policy.pools[index].id(),
        }
    }
}
