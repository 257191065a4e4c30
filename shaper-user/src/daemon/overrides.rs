//! Changes to the running state that are no changes to the policy: grants, resets and rehearsals.

use serde::{Deserialize, Serialize};
use shaper_common::abi::{
    key::Key,
    quota::Usage,
    side::Side,
    state::{Cause, Signal},
};
use shaper_engine::{
    report::{
        key::FlowKey,
        pools::PoolStats,
        quotas::{QuotaUse, holder_named},
    },
    view::View,
};
use shaper_policy::{
    model::{calendar::Moment, shedding::from_percent},
    refuse,
    syntax::{
        percent::Percent,
        problems::{Problems, suggest},
        quantity::Time,
        quota::Amount,
    },
};

const MOST_LISTED: usize = 100;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Adjusted {
    pub changed: bool,
    pub keys: usize,
    /// In words.
    #[serde(default)]
    pub changes: Vec<String>,
    #[serde(default)]
    pub dry_run: bool,
    /// The quotas after the change, a hundred at most.
    pub quotas: Vec<QuotaUse>,
}

pub fn grant(
    view: &View,
    rule: &str,
    key: Option<&str>,
    amount: Amount,
    dry_run: bool,
    now: Moment,
) -> Result<Adjusted, Problems> {
    let holder = holder_named(view, rule)?;
    let allowance = holder.allowance();
    if amount.in_packets != (allowance.per_byte == 0) {
        let unit = if amount.in_packets { "bytes" } else { "packets" };
        refuse!("the quota of `{rule}` counts {unit}, so a grant of {amount} does not fit it");
    }
    if key.is_none() && holder.is_keyed() {
        refuse!(
            "`{rule}` has a quota for each key: name one with --key, as `shaper quota show` lists them"
        );
    }
    let label = holder
        .label(&key.map(|key| FlowKey::parse(key, holder.entry)).transpose()?.unwrap_or_default());
    let changes = vec![format!("granted {amount} to {}", whose(holder.entry.name, key))];
    let adjusted =
        |quota| Adjusted { changed: true, keys: 1, changes, dry_run, quotas: vec![quota] };
    if dry_run {
        let quota = QuotaUse::new(view, holder, &label, holder.usage(&label), now);
        return Ok(adjusted(quota.with_grant(amount.units)));
    }
    let usage = holder
        .enter(&label, now.ticks, |usage| usage.refresh(&allowance, now.ticks))
        .ok_or_else(|| Problems::of("the table of quotas is full: raise max_quota_keys"))?;
    usage.refresh(&allowance, now.ticks);
    if usage.granted.get() > 1 << (Usage::COUNT_BITS - 2) {
        refuse!("nothing more can be granted in this period");
    }
    usage.granted.add(amount.units);
    usage.schedule.set(allowance.schedule);
    Ok(adjusted(QuotaUse::new(view, holder, &label, Some(usage), now)))
}

fn whose(rule: &str, key: Option<&str>) -> String {
    key.map_or(format!("`{rule}`"), |key| format!("{key} under `{rule}`"))
}

/// Clears what a key has used. With no key, it clears all keys of the rule.
pub fn reset(
    view: &View,
    rule: &str,
    key: Option<&str>,
    now: Moment,
) -> Result<Adjusted, Problems> {
    let holder = holder_named(view, rule)?;
    let only: Option<Key> =
        key.map(|key| FlowKey::parse(key, holder.entry)).transpose()?.map(|key| holder.label(&key));
    let mut adjusted = Adjusted::default();
    for (other, label, usage) in view.usages(now.ticks) {
        if other.entry.id == holder.entry.id
            && only.is_none_or(|only| only == label)
            && usage.used() != 0
        {
            while !usage.replace_used(usage.used(), 0) {
                usage.refresh(&holder.allowance(), now.ticks);
            }
            usage.schedule.set(usage.schedule.get() & !Usage::SPENT);
            (adjusted.changed, adjusted.keys) = (true, adjusted.keys + 1);
            adjusted.quotas.extend(
                (adjusted.keys <= MOST_LISTED)
                    .then(|| QuotaUse::new(view, holder, &label, Some(usage), now)),
            );
        }
    }
    let change = || format!("reset the quota of {}", whose(holder.entry.name, key));
    adjusted.changes.extend(adjusted.changed.then(change));
    Ok(adjusted)
}

pub fn inject(
    view: &View,
    pool: &str,
    Percent(overload): Percent,
    lasts: Time,
    now: Moment,
) -> Result<PoolStats, Problems> {
    let hint = || suggest(pool, view.policy.pools.iter().map(|pool| pool.name.as_str()));
    let index = view
        .policy
        .pool_index(pool)
        .ok_or_else(|| Problems::of(format!("no pool is named `{pool}`; {}", hint())))?;
    let until = now.ticks + lasts.ticks();
    view.signal(index, Cause::Injected, Signal::new(from_percent(overload), until));
    Ok(PoolStats::read(view, index, Side::In, now.ticks))
}
