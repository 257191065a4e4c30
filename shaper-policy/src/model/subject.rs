//! A rule, a subscriber or a pool, and how a name or an address finds one.

use shaper_common::abi::{compiled_policy::axis, id::Id};

use super::{
    conditions::Term,
    policy::{Policy, PolicyEntry},
    subscribers::Origin,
};
use crate::syntax::{
    fields::Fields,
    problems::{Problems, suggest},
    ranges::extent,
    values::{List, Net},
};

/// Names a pool even where a rule or a subscriber has the same name.
pub const POOL_PREFIX: &str = "pool:";

pub const PLAN_PREFIX: &str = "plan:";

crate::words! {
    Kind { Subscriber = "subscriber", Rule = "rule", Pool = "pool" }
}

impl Kind {
    pub fn of(id: Id) -> Self {
        match id {
            _ if id.is_subscriber() => Self::Subscriber,
            _ if id.is_rule() => Self::Rule,
            _ => Self::Pool,
        }
    }
}

#[derive(Clone, Copy)]
pub enum Subject<'a> {
    /// A rule or a subscriber, with the address by which it was looked up.
    Entry(PolicyEntry<'a>, Option<Net>),
    Pool(usize),
}

/// The ids that a name may stand for, the likeliest first. They need not be in the policy.
pub fn ids_named(name: &str) -> impl Iterator<Item = Id> + use<> {
    let prefixed = name.strip_prefix(POOL_PREFIX).map(Id::of_pool);
    [Some(Id::of_subscriber(name)), Some(Id::of_rule(name)), prefixed, Some(Id::of_pool(name))]
        .into_iter()
        .flatten()
}

impl<'a> Subject<'a> {
    pub fn find(policy: &'a Policy, text: &str) -> Result<Self, Problems> {
        Self::named(policy, text).map_or_else(|| Self::described(policy, text), Ok)
    }

    /// The same, but a part of a name will do if it fits only one subscriber. It is not for changes.
    pub fn search(policy: &'a Policy, text: &str) -> Result<Self, Problems> {
        Self::find(policy, text).or_else(|problems| match policy.roster.search(text)[..] {
            [only] => Ok(Self::Entry(policy.subscriber(only), None)),
            _ => Err(problems),
        })
    }

    pub fn named(policy: &'a Policy, name: &str) -> Option<Self> {
        let prefixed = || policy.pool_index(name.strip_prefix(POOL_PREFIX)?);
        let pool = || prefixed().or(policy.pool_index(name)).map(Self::Pool);
        policy.find_entry(name).map(|entry| Self::Entry(entry, None)).or_else(pool)
    }

    /// Offers the likeliest name for one that nothing has.
    pub fn suggest(policy: &Policy, name: &str) -> String {
        let pools = policy.pools.iter().map(|pool| pool.name.as_str());
        let names = policy.entries().map(|entry| entry.name).chain(pools);
        policy.roster.candidates(name).unwrap_or_else(|| suggest(name, names))
    }

    /// The subscriber that is called so or has that address, or else the first rule that names the address.
    fn described(policy: &'a Policy, text: &str) -> Result<Self, Problems> {
        let (roster, net) = (&policy.roster, Net::parse(text));
        let mut owners = match net {
            Some(Net(net)) => {
                let (family, range) = extent(net);
                Vec::from_iter(roster.owners_within(family, range))
            }
            None => roster.called(text),
        };
        let has_just_that =
            |it: &usize| net.is_some_and(|net| roster.subscribers[*it].addresses.contains(&net));
        if owners.iter().any(has_just_that) {
            owners.retain(has_just_that);
        }
        owners.dedup();
        match (&owners[..], net) {
            ([only], _) => Ok(Self::Entry(policy.subscriber(*only), net)),
            (several @ [_, _, ..], _) => {
                let several = roster.list(several);
                Err(Problems::of(format!("`{text}` fits several subscribers; give one name or address of {several}")))
            }
            ([], Some(net)) => rule_naming(policy, net).map(|it| Self::Entry(it, Some(net))).ok_or_else(|| {
                Problems::of(format!(
                    "no subscriber has {net}, and no rule names it; `shaper explain` tells what becomes of its packets"
                ))
            }),
            ([], None) => {
                let hint = Self::suggest(policy, text);
                Err(Problems::of(format!("no subscriber, rule or pool is named `{text}`; {hint}")))
            }
        }
    }

    /// A warning, if the subject's figures cover more or less traffic than the user asked about.
    pub fn caveat(self, policy: &Policy) -> Option<String> {
        let Self::Entry(entry, address) = self else { return None };
        let subscriber =
            policy.roster.index_of_id(entry.id).map(|it| &policy.roster.subscribers[it]);
        match subscriber {
            None => Some(format!(
                "the totals are those of all of rule `{}`, and not of {} alone",
                entry.name, address?
            )),
            Some(it) if it.origin == Origin::Unlisted => Some(format!(
                "{} is in no row: the totals are those of all unlisted addresses",
                address?
            )),
            Some(it) => address.iter().chain(&it.addresses).find_map(|net| {
                let rule = rule_naming(policy, *net)?.name;
                Some(format!(
                    "rule `{rule}` names {net} and comes first: what it takes is not counted here"
                ))
            }),
        }
    }

    pub fn id(self, policy: &Policy) -> Id {
        match self {
            Self::Entry(entry, _) => entry.id,
            Self::Pool(index) => policy.pools[index].id(),
        }
    }
}

impl Policy {
    /// A rule or a subscriber by its name, or a subscriber by an address or by what it is called.
    pub fn entry(&self, text: &str) -> Result<PolicyEntry<'_>, Problems> {
        if let Some(entry) = self.find_entry(text) {
            return Ok(entry);
        }
        self.sole_owner(text)?.ok_or_else(|| {
            let names = self.entries().map(|entry| entry.name);
            let hint = self.roster.candidates(text).unwrap_or_else(|| suggest(text, names));
            Problems::of(format!("no rule or subscriber is named `{text}`; {hint}"))
        })
    }

    /// The entry that an address or a circuit's name stands for, or `None` if `text` is neither. It
    /// refuses an address that shares its entry with strangers, whom a change would hit too.
    pub fn sole_owner(&self, text: &str) -> Result<Option<PolicyEntry<'_>>, Problems> {
        if Net::parse(text).is_none() && self.roster.called(text).is_empty() {
            return Ok(None);
        }
        let Subject::Entry(entry, address) = Subject::described(self, text)? else {
            return Ok(None);
        };
        let Fields { src, dst, addr, .. } = entry.fields;
        let is_just_that = |list: &List<Net>| list.0 == address.as_slice();
        let has_no_other = entry.fields.lists().next().is_none()
            && [src, dst, addr].into_iter().flatten().all(is_just_that);
        if entry.id.is_subscriber() || (has_no_other && !entry.is_unlisted) {
            return Ok(Some(entry));
        }
        Err(Problems::of(format!(
            "{text} is only one of the addresses under `{}`: give that name for all of them",
            entry.name
        )))
    }
}

fn rule_naming(policy: &Policy, net: Net) -> Option<PolicyEntry<'_>> {
    let (family, range) = extent(net.0);
    let names_it = |term: &Term| {
        let ends = [axis::SRC, axis::DST].map(|end| &term.0[end as usize + family]);
        ends.into_iter().flatten().any(|ranges| ranges.contains(range))
    };
    Some(policy.rules.iter().find(|it| it.conditions.terms.iter().any(names_it))?.entry())
}
