//! `shaper tree`.

use anyhow::Result;
use shaper_engine::report::{
    pools::Speed,
    tree::{Branch, Member, PoolSide, PoolTree, Traffic},
};
use shaper_policy::syntax::quantity::{Time, Unit};

use super::{
    global::Global,
    output::{Table, lines},
    quality,
};
use crate::api::{TreeQuery, client::Request};

#[derive(clap::Args)]
pub struct Arguments {
    /// How many of the busiest members of each pool to show [default: 3]
    #[arg(long, value_name = "N")]
    top: Option<usize>,
    /// The time over which rates are measured [default: 1s]
    #[arg(long, value_name = "TIME")]
    interval: Option<Time>,
}

impl Arguments {
    pub fn run(self, global: &Global) -> Result<()> {
        let query = TreeQuery { interval: self.interval, top: self.top };
        let tree: PoolTree = global.ask(Request::get("tree").query(&query)?)?;
        global.report(&tree, describe)
    }
}

fn describe(tree: &PoolTree) -> String {
    let notes = lines(quality::adaptive_notes(&tree.adaptive));
    if tree.pools.is_empty() {
        return format!("the policy has no pools\n{notes}");
    }
    let mut table = Table::new([
        "POOL",
        "DIRECTION",
        ">RATE",
        ">MINIMUM",
        ">WEIGHT",
        ">SHARE",
        ">PASSING",
        ">DROPPING",
    ]);
    for Branch { directions, busiest, .. } in &tree.pools {
        let Some(first) = directions.first().map(|it| &it.stats) else { continue };
        let unit = first.unit();
        for PoolSide { stats, traffic } in directions {
            let rate = stats.rate_here_text();
            let (minimum, weight) = (text(stats.position.min_rate), text(stats.position.weight));
            let (label, share) = (stats.label(), stats.share_text());
            let [passing, dropping] = speeds(*traffic, unit);
            table.add(&[
                &label,
                &stats.direction,
                &rate,
                &minimum,
                &weight,
                &share,
                &passing,
                &dropping,
            ]);
        }
        for Member { name, direction, min_rate, weight, traffic, .. } in busiest {
            let label = format!("{}· {name}", "  ".repeat(first.position.depth + 1));
            let [passing, dropping] = speeds(*traffic, unit);
            table.add(&[
                &label,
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
    format!("{table}\n{notes}")
}

pub fn text(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

pub fn speeds(Traffic { passing, dropping }: Traffic, unit: Unit) -> [String; 2] {
    [passing, dropping].map(|count| Speed::new(count.counted_in(unit), unit).to_string())
}
