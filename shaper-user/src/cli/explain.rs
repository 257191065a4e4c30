//! `shaper explain`.

use std::{
    iter::{once, repeat},
    path::PathBuf,
    sync::Arc,
};

use anyhow::Result;
use shaper_engine::{
    report::{
        bans::placed,
        explain::{Explanation, Question},
        pools::PoolStats,
    },
    simulate::offline_view,
};
use shaper_policy::model::calendar::Moment;

use super::{Global, flags::policy_from, flows::level, output::lines, quota::amount};
use crate::api::client::Request;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    packet: Question,
    /// Ask a policy file, with all its buckets empty, and not the daemon
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Arguments {
    pub fn run(self, global: &Global) -> Result<()> {
        let question = self.packet;
        let explanation = match self.config {
            Some(file) => {
                let now = Moment { ticks: 0, wall: jiff::Timestamp::now() };
                let policy = Arc::new(policy_from(&file)?);
                let view = offline_view(policy, question.interface.as_deref(), now.wall)?;
                question.answer(&view, now)?.0
            }
            None => global.ask(Request::get("explain").query(&question)?)?,
        };
        global.report(&explanation, describe)
    }
}

fn describe(explanation: &Explanation) -> String {
    let Explanation { rule, action, direction, interface, verdict, reason, observe, .. } =
        explanation;
    let on = interface.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
    let mut said = vec![match rule {
        Some(rule) => format!("rule     {rule} ({action}, {direction}{on})"),
        None => format!("rule     none matches ({direction}{on})"),
    }];
    if let (Some(key), Some(limit), Some(share)) =
        (&explanation.key, &explanation.limit, explanation.level)
    {
        said.push(format!("bucket   {key}: {}, capacity {}", limit.rate, limit.capacity));
        said.push(format!("level    {}", level(share)));
    }
    if let Some(quota) = &explanation.quota {
        let [left, all] = [quota.remaining, quota.allowance].map(|units| amount(quota, units));
        said.push(format!("quota    {left} of {all} left"));
    }
    let path = explanation.pool.iter().chain(&explanation.parents);
    for (pool, heading) in path.zip(once("pool").chain(repeat("within"))) {
        let PoolStats { name, overload, threshold, share, .. } = pool;
        let priority = explanation.priority.unwrap_or_default();
        let sheds = match threshold {
            100.0.. => "sheds nothing".into(),
            _ => format!("sheds priorities above {threshold}; this has {priority}"),
        };
        let rate = pool.rate_text();
        let share = share.map(|it| format!("; a share of its {rate} is {it}")).unwrap_or_default();
        said.push(format!("{heading:8} {name}: {overload}% overloaded, and {sheds}{share}"));
    }
    if let Some(rank) = &explanation.flood_rank {
        said.push(format!("flood    a limit on its way is flooded, and ranks it as `{rank}`"));
    }
    if let Some(ban) = &explanation.ban {
        let reason =
            if ban.reason.is_empty() { String::new() } else { format!(": {}", ban.reason) };
        let address = placed(&ban.address, ban.network);
        said.push(format!("ban      {address} ({}){reason}", super::ban::time_left(ban)));
    }
    let culprit = explanation
        .dropped_by
        .as_ref()
        .map(|pool| format!(", by pool `{pool}`"))
        .unwrap_or_default();
    said.push(match reason {
        None if explanation.delay_seconds > 0.0 => {
            format!("verdict  {verdict}, after {:.1} ms", explanation.delay_seconds * 1000.0)
        }
        Some(reason) if *observe && explanation.ban.is_none() => {
            format!(
                "verdict  {verdict}, as the rule only observes; it would drop ({reason}){culprit}"
            )
        }
        Some(reason) => format!("verdict  {verdict} ({reason}){culprit}"),
        None => format!("verdict  {verdict}"),
    });
    lines(said)
}
