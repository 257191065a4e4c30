//! Finds what `set` is to change, and rewrites keys that are aliases of others.

use serde_json::Value as Json;
use shaper_common::abi::side::Side;

use crate::{
    model::{
        policy::{Policy, PolicyEntry},
        pool::Pool,
        subject::{POOL_PREFIX, Subject},
    },
    refuse,
    syntax::{
        fields::Patch,
        problems::Problems,
        sides::SidedRate,
        values::{Directions, Value},
    },
};

impl Policy {
    pub(super) fn target(&self, name: &str) -> Result<Subject<'_>, Problems> {
        Subject::named(self, name).ok_or_else(|| {
            let kinds = if self.pools.is_empty() {
                "rule or subscriber"
            } else {
                "rule, subscriber or pool"
            };
            Problems::of(format!("no {kinds} is named `{name}`; {}", Subject::suggest(self, name)))
        })
    }

    /// Puts a change into canonical form, so that two changes can be compared. A pool's name gets
    /// `pool:`, so that a temporary change stays with the pool if a rule later takes its name.
    pub fn spell_out(&self, name: &str, patch: &Patch) -> Result<(String, Patch), Problems> {
        let (mut name, mut patch) = (name.to_owned(), patch.clone());
        if self.plan_meant(&name)?.is_some() {
            return Ok((name, patch));
        }
        match self.target(&name)? {
            Subject::Entry(entry, _) if entry.has_subscriber_sides() => {}
            Subject::Entry(rule, _) => spell_for_rule(rule, &mut patch)?,
            Subject::Pool(index) => {
                let prefixed = format!("{POOL_PREFIX}{}", self.pools[index].name);
                if self.find_entry(&prefixed).is_none() {
                    name = prefixed;
                }
                spell_for_pool(&self.pools[index], &mut patch);
            }
        }
        Ok((name, patch))
    }
}

/// For a rule, download is what comes in and upload what goes out.
fn spell_for_rule(rule: PolicyEntry, Patch(patch): &mut Patch) -> Result<(), Problems> {
    let keys = match rule.direction {
        Directions::Both => &[("download", "rate"), ("upload", "egress_rate")][..],
        Directions::Ingress => &[("download", "rate")],
        Directions::Egress => &[("upload", "rate")],
    };
    for (alias, key) in keys {
        let Some(rate) = patch.shift_remove(*alias) else { continue };
        if patch.insert((*key).into(), rate).is_some() {
            refuse!("`{alias}` and `{key}` are the same for rule `{}`: give one", rule.name);
        }
        // Egress falls back on `rate`, so pin its old value before `download` changes that.
        if let (2, None, Some(rate)) = (keys.len(), rule.fields.egress_rate, rule.fields.rate)
            && !patch.contains_key("upload")
        {
            patch.entry("egress_rate").or_insert(rate.write());
        }
    }
    Ok(())
}

/// As for a subscriber, `rate` sets both download and upload.
pub(super) fn spell_for_pool(Pool { fields, .. }: &Pool, Patch(patch): &mut Patch) {
    for SidedRate { both: (both, _), own } in [fields.rates(), fields.minimums()] {
        let sides = own.map(|(key, _)| key);
        let is_given = |key: &str| patch.get(key).is_some_and(|value| !value.is_null());
        let is_set = |side: Side| own[side].1.is_some() && !patch.contains_key(sides[side]);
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
