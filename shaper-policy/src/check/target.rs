//! What `set` means by a name, and by the keys that stand for others.

use serde_json::Value as Json;
use shaper_common::abi::side::Side;

use crate::{
    model::{policy::Policy, pool::Pool, rule::Rule},
    syntax::{
        fields::Patch,
        problems::{Problems, suggest},
        values::{Directions, Value},
    },
};

/// Names a pool even where a rule or a subscriber has its name.
const POOL_PREFIX: &str = "pool:";

/// By its place among its kind.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Target {
    Subscriber(usize),
    Rule(usize),
    Pool(usize),
}

impl Policy {
    pub(super) fn target(&self, name: &str) -> Result<Target, Problems> {
        let prefixed = || self.pool_index(name.strip_prefix(POOL_PREFIX)?);
        let target = (self.roster.index_of(name).map(Target::Subscriber))
            .or_else(|| self.rule_index(name).map(Target::Rule))
            .or_else(|| prefixed().or(self.pool_index(name)).map(Target::Pool));
        target.ok_or_else(|| {
            let pools = self.pools.iter().map(|pool| pool.name.as_str());
            let hint = suggest(name, self.entries().map(|entry| entry.name).chain(pools));
            let kinds = if self.pools.is_empty() {
                "rule or subscriber"
            } else {
                "rule, subscriber or pool"
            };
            Problems::of(format!("no {kinds} is named `{name}`; {hint}"))
        })
    }

    /// The same change in one spelling, by which it can be compared with others. A pool gets its
    /// prefix, so that a change that ends later stays with it if a rule takes its name.
    pub fn spell_out(&self, name: &str, patch: &Patch) -> Result<(String, Patch), Problems> {
        let (mut name, mut patch) = (name.to_owned(), patch.clone());
        match self.target(&name)? {
            Target::Subscriber(_) => {}
            Target::Rule(index) => spell_for_rule(&self.rules[index], &mut patch)?,
            target @ Target::Pool(index) => {
                let prefixed = format!("{POOL_PREFIX}{}", self.pools[index].name);
                if self.target(&prefixed)? == target {
                    name = prefixed;
                }
                spell_for_pool(&self.pools[index], &mut patch);
            }
        }
        Ok((name, patch))
    }
}

/// For a rule, download is what comes in and upload what goes out.
fn spell_for_rule(rule: &Rule, Patch(patch): &mut Patch) -> Result<(), Problems> {
    let keys = match rule.conditions.direction {
        Directions::Both => &[("download", "rate"), ("upload", "egress_rate")][..],
        Directions::Ingress => &[("download", "rate")],
        Directions::Egress => &[("upload", "rate")],
    };
    for (alias, key) in keys {
        let Some(rate) = patch.shift_remove(*alias) else { continue };
        if patch.insert((*key).into(), rate).is_some() {
            return Err(Problems::of(format!(
                "`{alias}` and `{key}` are the same for rule `{}`: give one",
                rule.name
            )));
        }
        // The way out must not follow a change of the way in.
        if let (2, None, Some(rate)) = (keys.len(), rule.fields.egress_rate, rule.fields.rate)
            && !patch.contains_key("upload")
        {
            patch.entry("egress_rate").or_insert(rate.write());
        }
    }
    Ok(())
}

/// As for a subscriber, `rate` sets both download and upload.
fn spell_for_pool(Pool { fields, .. }: &Pool, Patch(patch): &mut Patch) {
    for (both, sides, written) in [
        ("rate", ["download", "upload"], [fields.download, fields.upload]),
        ("min_rate", ["min_download", "min_upload"], [fields.min_download, fields.min_upload]),
    ] {
        let is_given = |key: &str| patch.get(key).is_some_and(|value| !value.is_null());
        let is_set = |side: Side| written[side].is_some() && !patch.contains_key(sides[side]);
        if is_given(both) && (Side::BOTH.into_iter().any(is_set)) {
            let rate = std::mem::take(&mut patch[both]);
            for side in sides {
                patch.entry(side).or_insert_with(|| rate.clone());
            }
        } else if Side::BOTH.into_iter().all(|side| is_given(sides[side]) || is_set(side))
            && sides.into_iter().any(is_given)
        {
            patch.entry(both).or_insert(Json::Null);
        }
    }
}
