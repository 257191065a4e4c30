//! `shaper flows`.

use anyhow::Result;
use shaper_engine::{
    report::flows::{Flow, Flows},
    text::{gauge, grouped},
};

use super::{
    Global,
    output::{Table, cells},
};
use crate::api::{ReportQuery, client::Request};

#[derive(clap::Args)]
pub struct Arguments {
    /// Only those of this rule or subscriber
    rule: Option<String>,
    /// How many to show
    #[arg(long, value_name = "N", default_value_t = 20)]
    top: usize,
}

impl Arguments {
    pub fn run(self, global: &Global) -> Result<()> {
        let request =
            Request::get("flows").query(&ReportQuery { rule: self.rule, top: Some(self.top) })?;
        global.report(&global.ask(request)?, |Flows { flows }| {
            if flows.is_empty() {
                return "no flow has used a bucket yet".into();
            }
            let rows = flows.iter().map(|flow| row(flow).chain([level(flow.level)]));
            Table::of(HEADINGS.into_iter().chain(["LEVEL"]), rows)
        })
    }
}

pub const HEADINGS: [&str; 7] =
    ["RULE", "DIRECTION", "FLOW", ">PASSED", ">BYTES", ">DROPPED", ">BYTES"];

pub fn row(flow: &Flow) -> impl Iterator<Item = String> {
    let dropped = match flow.would_drop {
        Some(count) => [format!("would {}", grouped(count.packets)), cells(count)[1].clone()],
        None => cells(flow.dropped),
    };
    [flow.rule.clone(), flow.direction.clone(), flow.key.to_string()]
        .into_iter()
        .chain(cells(flow.passed))
        .chain(dropped)
}

pub fn level(share: f64) -> String {
    format!("{} {:3.0}%", gauge(share, 10), share * 100.0)
}
