//! What is wrong with a daemon, in words.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{
    bans::BanStatus,
    quality::AdaptiveRate,
    status::{FleetStatus, QuotaStatus, Refusal, Status},
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Warning {
    pub level: Level,
    pub message: String,
}

shaper_policy::words! {
    Level { Warning = "warning", Missing = "missing", Refused = "refused", Failed = "failed" }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.level {
            Level::Warning => write!(f, "warning: {}", self.message),
            level => write!(f, "{}: {}", level.name().to_uppercase(), self.message),
        }
    }
}

impl Status {
    /// Attacks and interfaces that have failed are not among these: they have lists of their own.
    pub fn find_warnings(&self) -> Vec<Warning> {
        let missing = self.not_restored.iter().map(|it| (Level::Missing, it.to_string()));
        let refused = self.refused_reload.iter().map(|it| (Level::Refused, refusal(it)));
        let failed = self.failures().map(|it| (Level::Failed, it.clone()));
        let all = missing.chain(refused).chain(failed);
        let all = all.chain(self.cautions().into_iter().map(|it| (Level::Warning, it)));
        all.map(|(level, message)| Warning { level, message }).collect()
    }

    fn failures(&self) -> impl Iterator<Item = &String> {
        let saves = [
            &self.policy_save_error,
            &self.quotas.save_error,
            &self.history.save_error,
            &self.bans.save_error,
            &self.defence.save_error,
            &self.changes_save_error,
            &self.tokens_save_error,
        ];
        let optional = self.fleet.iter().map(|it| &it.save_error);
        saves.into_iter().chain(optional).chain(self.web.iter().map(|it| &it.error)).flatten()
    }

    fn cautions(&self) -> Vec<String> {
        let mut all = Vec::new();
        for it in &self.interfaces {
            let bypass = it.bypass.iter().filter(|it| !it.is_sound());
            all.extend(bypass.map(|bypass| format!("{}: {bypass}", it.name)));
            all.extend(it.warnings.iter().map(|warning| format!("{}: {warning}", it.name)));
        }
        for it in &self.containers {
            let name = it.name();
            all.extend(it.warnings.iter().map(|warning| format!("container `{name}`: {warning}")));
        }
        all.extend(of_adaptive_rates(&self.adaptive));
        all.extend(self.bans.table_full.then(|| BanStatus::TABLE_FULL.into()));
        all.extend(self.bans.restore_warning());
        all.extend(self.quotas.table_full.then(|| QuotaStatus::TABLE_FULL.into()));
        all.extend(self.clamping.warnings().map(String::from));
        all.extend(self.fleet.iter().flat_map(of_fleet));
        all
    }
}

/// Once for both directions of a link.
pub fn of_adaptive_rates(rates: &[AdaptiveRate]) -> impl Iterator<Item = String> {
    let links = rates.chunk_by(|a, b| (&a.name, a.kind) == (&b.name, b.kind)).map(|it| &it[0]);
    links.flat_map(|AdaptiveRate { kind, name, warnings, .. }| {
        warnings.iter().map(move |warning| format!("{kind} `{name}`: {warning}"))
    })
}

fn refusal(Refusal { at, error, at_start }: &Refusal) -> String {
    let (what, kept) = if *at_start { ("start", "last good") } else { ("reload", "earlier") };
    format!("the files of the {what} at {at:.0}, so the {kept} policy is in force: {error}")
}

fn of_fleet(fleet: &FleetStatus) -> impl Iterator<Item = String> {
    let down = fleet.connections().filter(|(_, it)| !it.connected).map(|(what, it)| {
        let why = it.error.as_deref().unwrap_or("connecting");
        format!("fleet: no {what} for now: {why}")
    });
    down.chain(fleet.shared_pools.iter().flat_map(|pool| {
        let (name, direction) = (&pool.name, &pool.direction);
        pool.warnings.iter().map(move |it| format!("pool `{name}` ({direction}): {it}"))
    }))
}
