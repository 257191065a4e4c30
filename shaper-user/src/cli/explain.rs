//! `shaper explain`.

use std::{path::PathBuf, sync::Arc};

use anyhow::Result;

use super::{Global, flags::policy_from, flows::level, output::lines, quota::amount};
use crate::{
    api::client::Request,
    policy::model::calendar::Moment,
    report::explain::{Explanation, Question},
    simulate::offline_view,
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    question: Question,
    /// Ask a policy file, with all its buckets empty, and not the daemon
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Arguments {
    pub fn run(self, global: &Global) -> Result<()> {
        let Self { question, config } = self;
        let explanation = match config {
            Some(file) => {
                let now = Moment { ticks: 0, wall: jiff::Timestamp::now() };
                question.answer(
                    &offline_view(
                        Arc::new(policy_from(&file)?),
                        question.interface.as_deref(),
                        now.wall,
                    )?,
                    now,
                )?
            }
            None => global.client()?.ask(Request::get("explain").query(&question)?)?,
        };
        global.output().report(&explanation, describe)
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
        said.push(format!(
            "quota    {} of {} left",
            amount(quota, quota.remaining),
            amount(quota, quota.allowance)
        ));
    }
    if let (Some(pool), Some(score)) = (&explanation.pool, explanation.priority) {
        said.push(format!(
            "pool     {}: {}% overloaded, shedding scores above {}; this has {score}",
            pool.name, pool.overload, pool.threshold
        ));
    }
    said.push(match reason {
        None if explanation.delay_seconds > 0.0 => {
            format!("verdict  {verdict}, after {:.1} ms", explanation.delay_seconds * 1000.0)
        }
        Some(reason) if *observe => {
            format!("verdict  {verdict}, as the rule only observes; it would drop ({reason})")
        }
        Some(reason) => format!("verdict  {verdict} ({reason})"),
        None => format!("verdict  {verdict}"),
    });
    lines(said)
}
