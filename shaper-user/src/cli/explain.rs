//! `shaper explain`.

use std::{path::PathBuf, sync::Arc};

use anyhow::Result;

use super::{Global, flags::policy_from, flows::level, output::lines};
use crate::{
    api::client::Request,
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
            Some(file) => question.answer(
                &offline_view(Arc::new(policy_from(&file)?), question.interface.as_deref())?,
                0,
            )?,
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
    said.push(match reason {
        Some(reason) if *observe => {
            format!("verdict  {verdict}, as the rule only observes; it would drop ({reason})")
        }
        Some(reason) => format!("verdict  {verdict} ({reason})"),
        None => format!("verdict  {verdict}"),
    });
    lines(said)
}
