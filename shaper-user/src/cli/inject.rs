//! `shaper inject`.

use std::collections::HashSet;

use anyhow::Result;
use hyper::Method;
use serde::Serialize;
use shaper_engine::{
    report::{Count, pools::PoolStats, stats::Stats},
    text::grouped,
};

use super::{
    Global,
    output::{Table, cells, say},
};
use crate::api::{InjectQuery, client::Request};

#[derive(clap::Args)]
pub struct Arguments {
    /// The pool, as `shaper tree` lists it
    pool: String,
    #[command(flatten)]
    query: InjectQuery,
}

#[derive(Serialize)]
struct Report {
    pool: String,
    overload: f64,
    threshold: f64,
    rules: Vec<Loss>,
}

#[derive(Serialize)]
struct Loss {
    name: String,
    priority: u32,
    passed: Count,
    dropped: Count,
    /// The packets among those dropped.
    shed: u64,
}

impl Arguments {
    pub fn run(self, global: &Global) -> Result<()> {
        let (lasts, Self { pool, query }) = (self.query.lasts, self);
        let earlier: Stats = global.ask(Request::get("stats"))?;
        let request = Request::new(Method::POST, "pools").named(&pool).named("inject");
        let PoolStats { overload, threshold, .. } = global.ask(request.query(&query)?)?;
        say(format!(
            "pool `{pool}` is {overload}% overloaded for {lasts}, and sheds priorities above {threshold}"
        ));
        std::thread::sleep(lasts.0);

        let before = earlier.by_name();
        // A pool comes after its parent.
        let mut below = HashSet::from([pool.clone()]);
        for PoolStats { name, position, .. } in &earlier.pools {
            if position.parent.as_ref().is_some_and(|parent| below.contains(parent)) {
                below.insert(name.clone());
            }
        }
        let later: Stats = global.ask(Request::get("stats"))?;
        let members = later
            .rules
            .into_iter()
            .filter(|it| it.pool.as_ref().is_some_and(|pool| below.contains(pool)));
        let losses = members.map(|rule| {
            let old = before.get(rule.name.as_str()).map(|it| &it.total);
            let [shed_before, shed] = [old, Some(&rule.total)]
                .map(|it| it.and_then(|it| it.reasons.get("shed")).copied().unwrap_or(0));
            let [passed, dropped] = rule.total.growth(old);
            Loss {
                name: rule.name,
                priority: rule.priority.unwrap_or_default(),
                passed,
                dropped,
                shed: shed.saturating_sub(shed_before),
            }
        });
        let rules = losses.collect();
        global.report(&Report { pool, overload, threshold, rules }, describe)
    }
}

fn describe(report: &Report) -> String {
    let mut table =
        Table::new(["RULE", ">PRIORITY", ">PASSED", ">BYTES", ">DROPPED", ">BYTES", ">SHED"]);
    for Loss { name, priority, passed, dropped, shed } in &report.rules {
        let [passed, dropped] = [*passed, *dropped].map(cells);
        table.add(&[
            name,
            priority,
            &passed[0],
            &passed[1],
            &dropped[0],
            &dropped[1],
            &grouped(*shed),
        ]);
    }
    table.to_string()
}
