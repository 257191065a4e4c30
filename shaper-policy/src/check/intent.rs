//! What a user means by the name that is given to `set`.

use crate::{
    model::{
        policy::{Policy, PolicyEntry},
        subject::{PLAN_PREFIX, POOL_PREFIX, Subject},
    },
    syntax::{
        fields::Patch,
        problems::Problems,
        values::{List, Name, Per},
    },
};

/// The rule that `shaper run` makes of its flags, and the pool that `--defend` and `--total` add.
pub const RULE_OF_FLAGS: &str = "default";
pub const POOL_OF_FLAGS: &str = "total";

/// The keys of a limit that `--defend` moves from the rule to the pool, with their names there.
const LIMIT_KEYS: [(&str, &str); 5] = [
    ("rate", "rate"),
    ("download", "rate"),
    ("egress_rate", "egress_rate"),
    ("upload", "egress_rate"),
    ("capacity", "capacity"),
];

impl Policy {
    /// The name and the patch to give to [`Self::set`]. `text` may also be an address or a circuit's name.
    pub fn intended_change(&self, text: &str, patch: &Patch) -> Result<(String, Patch), Problems> {
        let entry = match Subject::named(self, text) {
            Some(Subject::Entry(entry, _)) => Some(entry),
            Some(Subject::Pool(_)) => None,
            None if text.starts_with(PLAN_PREFIX) => None,
            None => self.sole_owner(text)?,
        };
        match entry {
            Some(entry) if self.has_only_a_total(entry) => change_of_total(entry, patch),
            _ => Ok((entry.map_or(text, |it| it.name).into(), patch.clone())),
        }
    }

    /// Whether this is the rule of `run --defend --rate R`, whose limit lies in its pool.
    fn has_only_a_total(&self, PolicyEntry { name, fields, .. }: PolicyEntry) -> bool {
        name == RULE_OF_FLAGS
            && fields.rate.is_none()
            && fields.per == Some(List(vec![Per::Src]))
            && fields.pool == Some(Name(POOL_OF_FLAGS.into()))
            && self.pool_index(POOL_OF_FLAGS).is_some_and(|pool| self.pools[pool].is_defended())
    }
}

/// As for `run --defend`, a rate is the total unless it comes with `per`.
fn change_of_total(rule: PolicyEntry, patch: &Patch) -> Result<(String, Patch), Problems> {
    let in_pool = |key: &str| Some(LIMIT_KEYS.iter().find(|it| it.0 == key)?.1);
    let moved = patch.0.iter().filter_map(|(key, json)| Some((in_pool(key)?.into(), json.clone())));
    let moved = Patch(moved.collect());
    if moved.0.is_empty() || patch.0.contains_key("per") {
        Ok((rule.name.into(), patch.clone()))
    } else if moved.0.len() == patch.0.len() {
        Ok((format!("{POOL_PREFIX}{POOL_OF_FLAGS}"), moved))
    } else {
        Err(Problems::of(format!(
            "the limit of `{}` is that of pool `{POOL_OF_FLAGS}`: set it on its own, or add `--per src` to limit each source",
            rule.name
        )))
    }
}
