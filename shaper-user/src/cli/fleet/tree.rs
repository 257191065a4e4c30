//! `shaper fleet tree` and `shaper fleet forget`.

use std::num::NonZero;

use anyhow::{Result, ensure};
use serde_json::json;
use shaper_engine::text::counted;
use shaper_policy::{model::fleet::Topic, syntax::quantity::Time};

use crate::{
    api::client::block_on,
    cli::{
        global::Global,
        output::{Table, say},
    },
    fleet::{
        broker::Broker,
        shares::{
            survey,
            survey::{Survey, SurveyedNode, SurveyedPool},
        },
    },
};

pub fn show(
    broker: &Broker,
    expect: Option<NonZero<usize>>,
    timeout: Time,
    global: &Global,
) -> Result<()> {
    let expected = expect.map_or(1, NonZero::get);
    let survey = block_on(Survey::take(broker, expected, timeout.0))?;
    global.report(&survey, describe)?;
    if !survey.complete {
        say(format!("warning: not every node has spoken within {timeout}; raise --timeout"));
    }
    let heard = survey.heard();
    ensure!(
        heard >= expected,
        "{} told of a shared pool within {timeout}",
        counted(heard as u64, "node")
    );
    Ok(())
}

pub fn forget(broker: &Broker, node: &Topic, timeout: Time, global: &Global) -> Result<()> {
    block_on(survey::forget(broker, &node.to_string(), timeout.0))?;
    global.report(&json!({"forgotten": node}), |_| {
        format!("the parts of {node} go to the other nodes")
    })
}

fn describe(survey: &Survey) -> String {
    let mut table = Table::new(["POOL", "DIRECTION", ">DEMAND", ">PART", "REMARKS"]);
    for SurveyedPool { name, direction, rate: lowest, demand, nodes } in &survey.pools {
        let count = counted(nodes.len() as u64, "node");
        table.add(&[name, direction, demand, lowest, &count]);
        for SurveyedNode { node, rate, demand, part, stale } in nodes {
            let remarks = [
                stale.then(|| "stale".into()),
                (rate != lowest).then(|| format!("its policy has {rate}")),
            ];
            let remarks = Vec::from_iter(remarks.into_iter().flatten()).join(", ");
            table.add(&[&format!("  {node}"), &"", demand, part, &remarks]);
        }
    }
    table.to_string()
}
