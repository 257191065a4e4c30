//! `shaper check` and `shaper config`, which read a policy and change nothing.

use std::path::Path;

use anyhow::Result;
use serde_json::json;
use shaper_datapath::host;
use shaper_engine::text::{counted, toml_of};
use shaper_policy::{
    Source,
    model::action::ActionConfig,
    syntax::{files::Missing, problems::Place},
};

use super::{
    global::Global,
    output::{lines, say_all},
};
use crate::api::{Config, client::Request};

pub fn check(file: &Path, global: &Global) -> Result<()> {
    let (policy, mut warnings) = Source::open(file)?.check(Missing::ReadFromDisk).map_err(|mut problems| {
        if file.extension().is_some_and(|it| it.eq_ignore_ascii_case("csv")) {
            let advice = "to check subscribers, check a policy that has this as `file` in [[subscribers]]";
            problems.note(Place::NOWHERE, advice);
        }
        problems
    })?;
    if let Some(lack) =
        policy.action_configs().any(ActionConfig::delays).then(host::lack_of_fq).flatten()
    {
        warnings.warn(Place::new(file, None), format!("it cannot run on this host: {lack}"));
    }
    say_all(&warnings);
    let (rules, subscribers) = (policy.rules.len() as u64, policy.roster.count() as u64);
    let report = json!({"rules": rules, "subscribers": subscribers, "problems": warnings});
    global.report(&report, |_| {
        lines([format!(
            "{} is valid: {}, {}",
            file.display(),
            counted(rules, "rule"),
            counted(subscribers, "subscriber")
        )])
    })
}

pub fn config(global: &Global) -> Result<()> {
    let config: Config = global.ask(Request::get("policy"))?;
    global.report(&config.policy, toml_of)
}
