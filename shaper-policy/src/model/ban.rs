//! When a rule bans a source.

use std::time::Duration;

use shaper_common::abi::{ban::BanTerms, counters::Verdict};

use super::scope::Scope;
use crate::syntax::{
    fields::{Fields, is_on},
    problems::{Fault, fault},
    quantity::Time,
    values::{Action, Directions, Per},
};

const DEFAULT_BAN: Time = Time(Duration::from_hours(1));

/// `None` for a rule that bans nobody.
pub fn terms(fields: &Fields, scope: &Scope) -> Result<Option<BanTerms>, Fault> {
    let Some(after) = fields.ban_after else { return Ok(None) };
    // If the rule groups sources by prefix, it bans the whole prefix.
    let Scope { prefix4, prefix6, .. } =
        if scope.parts.contains(&Per::Src) { scope } else { &Scope::ALL };
    let faults = [
        (fields.action == Some(Action::Pass), "a rule that passes drops nothing"),
        (
            fields.direction == Some(Directions::Egress),
            "bans are for incoming packets, and this rule sees none",
        ),
        (*prefix4 == 0 || *prefix6 == 0, "with a prefix of 0 bits it would ban everybody"),
    ];
    if let Some((_, why)) = faults.iter().find(|it| it.0) {
        fault!("ban_after", "`ban_after` cannot work: {why}");
    }
    // A full pool also drops packets of sources that behave, so its drops count towards a ban only
    // if the rule has no limit of its own.
    let counted: &[_] = match has_own_limit(fields) {
        true => &[Verdict::Overflow, Verdict::Denied, Verdict::QuotaSpent],
        false => &[Verdict::Pool, Verdict::Shed],
    };
    Ok((!is_on(fields.observe)).then(|| BanTerms {
        within: after.within.ticks(),
        lasts: fields.ban_for.unwrap_or(DEFAULT_BAN).ticks(),
        drops: after.drops,
        verdicts: counted.iter().map(|verdict| 1 << *verdict as u32).sum(),
        lengths: [*prefix4 as u16, *prefix6 as u16],
    }))
}

/// Whether one source can fill the limit whose drops count, and so get the others banned.
pub fn hits_bystanders(fields: &Fields, scope: &Scope) -> bool {
    fields.ban_after.is_some()
        && fields.action != Some(Action::Drop)
        && !(has_own_limit(fields) && scope.parts.contains(&Per::Src))
}

fn has_own_limit(fields: &Fields) -> bool {
    fields.rate.is_some() || fields.quota.is_some() || fields.action == Some(Action::Drop)
}
