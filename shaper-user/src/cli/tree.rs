//! `shaper tree`.

use anyhow::Result;
use shaper_engine::report::{
    Count,
    pools::Speed,
    tree::{Branch, Member, PoolSide, PoolTree, Traffic, fold_idle},
    warnings,
};
use shaper_policy::syntax::{
    problems::first_few,
    quantity::{Time, Unit},
};

use super::{
    global::Global,
    output::{Table, lines},
    quality,
};
use crate::api::{TreeQuery, client::Request};

const MOST_IDLE_NAMED: usize = 5;

#[derive(clap::Args)]
pub struct Arguments {
    /// How many of the busiest members of each pool to show [default: 3]
    #[arg(long, value_name = "N")]
    top: Option<usize>,
    /// The time over which rates are measured [default: 1s]
    #[arg(long, value_name = "TIME")]
    interval: Option<Time>,
    /// Also show the pools that are idle
    #[arg(long)]
    all: bool,
}

impl Arguments {
    pub fn run(self, global: &Global) -> Result<()> {
        let query = TreeQuery { interval: self.interval, top: self.top };
        let tree: PoolTree = global.ask(Request::get("tree").query(&query)?)?;
        global.report(&tree, |tree| describe(tree, self.all))
    }
}

fn describe(tree: &PoolTree, with_idle: bool) -> String {
    let mut notes = quality::adaptive_notes(&tree.adaptive);
    notes.extend(warnings::of_adaptive_rates(&tree.adaptive).map(|it| format!("warning: {it}")));
    let notes = lines(notes);
    if tree.pools.is_empty() {
        return format!("the policy has no pools\n{notes}");
    }
    let (shown, idle) =
        if with_idle { (tree.pools.iter().collect(), Vec::new()) } else { fold_idle(&tree.pools) };
    let headings = "POOL,?CIRCUIT,DIRECTION,>RATE,>MINIMUM,>WEIGHT,>SHARE,>PASSING,>DROPPING,>OFFERED,?>WOULD DROP,>LOAD";
    let mut table = Table::new(headings.split(','));
    for Branch { directions, busiest, .. } in shown {
        let Some(first) = directions.first().map(|it| &it.stats) else { continue };
        let unit = first.unit();
        let speed = |count: Count| Speed::new(count.counted_in(unit), unit);
        for PoolSide { stats, traffic, offered, would_drop, load } in directions {
            let [passing, dropping] = speeds(*traffic, unit);
            table.add(&[
                &stats.label(),
                &"",
                &stats.way(),
                &stats.rate_here_text(),
                &text(stats.position.min_rate),
                &text(stats.position.weight),
                &stats.share_text(),
                &passing,
                &dropping,
                &speed(*offered),
                &text((would_drop.bytes > 0).then(|| speed(*would_drop))),
                &text(stats.rate.map(|_| format!("{:.0}%", 100.0 * load))),
            ]);
        }
        for Member { name, circuit, direction, min_rate, weight, traffic, .. } in busiest {
            let label = format!("{}· {name}", "  ".repeat(first.position.depth + 1));
            let [passing, dropping] = speeds(*traffic, unit);
            table.add(&[
                &label,
                &text(circuit.as_ref()),
                direction,
                &"",
                &text(*min_rate),
                weight,
                &"",
                &passing,
                &dropping,
            ]);
        }
    }
    let idle = first_few(idle, MOST_IDLE_NAMED, |it| it.name.clone());
    format!(
        "{table}{}\n{notes}",
        lines(idle.map(|names| format!("idle, and shown by --all: {names}")))
    )
}

pub fn text(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

pub fn speeds(Traffic { passing, dropping }: Traffic, unit: Unit) -> [String; 2] {
    [passing, dropping].map(|count| Speed::new(count.counted_in(unit), unit).to_string())
}
