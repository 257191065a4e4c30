//! `shaper status`.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::json;
use shaper_datapath::attach::leftovers;
use shaper_engine::{
    report::{
        attachment::Attachment,
        attacks::{Attack, Learned},
        containers::ContainerStatus,
        limit::Limit,
        status::{FleetStatus, SharedPool, Status},
    },
    text::{counted, duration, grouped, scaled},
};
use shaper_policy::{
    check::live::LiveCounts,
    diff::plain,
    syntax::{
        fields::{Fields, Role},
        problems::first_few,
    },
};

use super::{
    Global, Reported,
    output::{Table, lines},
};
use crate::api::client::{NoDaemon, Request};

pub fn run(global: &Global) -> Result<()> {
    match global.ask::<Status>(Request::get("status")) {
        Err(error) if error.is::<NoDaemon>() => without_daemon(global),
        status => global.report(&status?, describe),
    }
}

fn without_daemon(global: &Global) -> Result<()> {
    let hooks = leftovers::list(global.run_dir()?.path())?;
    let interfaces = hooks.chunk_by(|a, b| a.0 == b.0);
    let names = Vec::from_iter(interfaces.clone().map(|hooks| hooks[0].0.as_str())).join(", ");
    let interfaces = interfaces
        .map(|it| json!({"name": it[0].0, "attached": Vec::from_iter(it.iter().map(|it| it.1))}));
    let state = if hooks.is_empty() { "detached" } else { "orphaned" };
    global.report(&json!({"state": state, "interfaces": Vec::from_iter(interfaces)}), |_| {
        match hooks.is_empty() {
            true => "no daemon is running, and nothing is attached: start one with `shaper run`".into(),
            false => lines([format!("limits are in force on {names}, with no daemon: take them over with `shaper run`, or lift them with `shaper detach`")]),
        }
    })?;
    Err(Reported.into())
}

fn describe(status: &Status) -> String {
    let Status { version, pid, max_flows, .. } = status;
    let heading = format!(
        "shaper {version}, process {pid}, up {}; room for {} flows; the limits {} a crash",
        duration(status.uptime_seconds as f64),
        grouped((*max_flows).into()),
        if status.pinned { "outlive" } else { "do not outlive" },
    );
    let mut interfaces = Table::new(["INTERFACE", "HOOK", "ATTACHED AT", "WHY"]);
    for attachment @ Attachment { name, hook, why, error, .. } in &status.interfaces {
        let why = error.as_ref().map_or(why.clone(), |error| format!("FAILED: {error}"));
        interfaces.row([name.clone(), hook.to_string(), attachment.points(), why]);
    }
    for name in &status.waiting_for {
        interfaces.row([name, "-", "-", "no such interface yet"].map(String::from));
    }
    let mut rules = Table::new(["RULE", "MATCHES", "DOES"]);
    let of_containers = BTreeSet::from_iter(status.containers.iter().flat_map(|it| &it.rule));
    let own_rules =
        Vec::from_iter(status.rules.iter().filter(|it| !of_containers.contains(&it.name)));
    for rule in &own_rules {
        rules.row([rule.name.clone(), conditions(&rule.fields), rule.to_string()]);
    }

    let mut notes = Vec::from_iter(
        (status.subscribers > 0).then(|| counted(status.subscribers as u64, "subscriber")),
    );
    if let bans @ 1.. = status.bans.manual + status.bans.automatic {
        notes.push(format!("{} in force: see `shaper bans`", counted(bans as u64, "ban")));
    }
    for it @ Learned { pool, direction, .. } in &status.defence.learned {
        let [normal, limit] =
            [it.normal_packets_per_second, it.limit_packets_per_second].map(|it| scaled(it, "pps"));
        notes.push(format!(
            "pool `{pool}` ({direction}) steps in above {limit} of unproven traffic; normal is up to {normal}"
        ));
    }
    notes.extend(super::quality::adaptive_notes(&status.adaptive));
    for Attack { pool, direction, seconds, .. } in &status.attacks {
        let time = duration(*seconds);
        notes.push(format!(
            "warning: pool `{pool}` ({direction}) has been flooded for {time}: see `shaper attacks`"
        ));
    }
    notes.extend(status.bypassed.map(|it| {
        format!(
            "bypass: {} forwarded, {} of them lost",
            counted(it.frames, "frame"),
            grouped(it.lost)
        )
    }));
    for Attachment { name, bypass, .. } in &status.interfaces {
        notes.extend(bypass.iter().filter(|it| it.is_sound()).map(|it| format!("{name}: {it}")));
    }
    let policed = status.containers.iter().flat_map(|it| &it.container.policed_because);
    let policed = BTreeSet::from_iter(policed).into_iter();
    notes.extend(policed.map(|why| format!("policed and not delayed: {why}")));
    notes.extend(live_changes(status));
    for change in status.temporary.iter().filter(|it| !it.outlasts_reload) {
        let fields = Vec::from_iter(change.fields.0.keys().map(String::as_str)).join(", ");
        let what = if fields.is_empty() { "rule".into() } else { format!("change of {fields}") };
        notes.push(format!(
            "`{}`: the {what} ends in {}",
            change.rule,
            duration(change.seconds_left)
        ));
    }
    let warning = |seconds| {
        format!("the policy goes back in {}, unless `shaper confirm` follows", duration(seconds))
    };
    notes.extend(status.confirm_within_seconds.map(warning));
    notes.extend(status.web.iter().map(|it| format!("the web page is at {}", it.url)));
    notes.extend(status.fleet.iter().flat_map(fleet_notes));
    notes.extend(status.find_warnings().iter().map(ToString::to_string));
    let rules = if own_rules.is_empty() { String::new() } else { format!("{rules}\n") };
    let containers = container_table(&status.containers);
    format!("{heading}\n\n{interfaces}\n{rules}{containers}{}", lines(notes))
}

/// One line, since an ISP may have thousands.
fn live_changes(Status { live_changes, temporary, .. }: &Status) -> Option<String> {
    let LiveCounts { changed, added, removed, plans } = *live_changes;
    let for_a_time = temporary.iter().filter(|it| it.outlasts_reload).count();
    let counts = [
        (changed, "changed"),
        (added, "added"),
        (removed, "removed"),
        (plans, "to plans"),
        (for_a_time, "for a time"),
    ];
    let counts = first_few(counts.iter().filter(|it| it.0 > 0), usize::MAX, |(count, what)| {
        format!("{} {what}", grouped(*count as u64))
    });
    Some(format!("live changes to subscribers, which a reload keeps: {}", counts?))
}

fn container_table(containers: &[ContainerStatus]) -> String {
    let mut table = Table::new(["CONTAINER", "INTERFACE", "ACTION", "RECEIVES", "SENDS", "POOL"]);
    let limit = |Limit { rate, capacity }: &Limit| format!("{rate}, capacity {capacity}");
    for it in containers {
        let cells = [
            Some(it.name().into()),
            Some(it.container.device.clone()),
            it.action.map(|action| action.to_string()),
            it.receives.as_ref().map(limit),
            it.sends.as_ref().map(limit),
            it.pool.clone(),
        ];
        table.row(cells.map(|cell| cell.unwrap_or_else(|| "-".into())));
    }
    if containers.is_empty() { String::new() } else { format!("{table}\n") }
}

fn fleet_notes(fleet: &FleetStatus) -> Vec<String> {
    let FleetStatus { node, url, spooled, overflowed, .. } = fleet;
    let mut notes = vec![format!(
        "node {node} at {url}: commands are {}; {} spooled, {} overflowed",
        if fleet.accept_commands { "accepted" } else { "refused" },
        counted(*spooled, "event"),
        grouped(*overflowed),
    )];
    for SharedPool { name, direction, rate, part, nodes, stale, .. } in &fleet.shared_pools {
        let (nodes, stale) = (
            counted(*nodes as u64, "node"),
            if *stale { ", which is stale: it stays so until the broker is reached" } else { "" },
        );
        let pool = format!("pool `{name}` ({direction})");
        notes.push(format!("{pool}: {rate} among {nodes}; this one's part is {part}{stale}"));
    }
    notes
}

fn conditions(fields: &Fields) -> String {
    const WIDEST: usize = 60;
    let names =
        Vec::from_iter(fields.names_in(Role::Condition).filter(|name| *name != "direction"));
    let mut shown = fields.entries();
    shown.retain(|(name, value)| names.contains(name) && *value != false);
    let words = shown.into_iter().map(|(name, value)| match value.as_bool() {
        Some(true) => name.into(),
        _ => format!("{name} {}", plain(&value)),
    });
    let text = Vec::from_iter(words).join(", ");
    match text.char_indices().nth(WIDEST) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None if text.is_empty() => "everything".into(),
        None => text,
    }
}
