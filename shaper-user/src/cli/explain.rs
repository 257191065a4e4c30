//! `shaper explain`.

use std::{
    iter::{once, repeat},
    net::IpAddr,
    path::PathBuf,
    sync::Arc,
};

use anyhow::Result;
use shaper_engine::{
    report::{
        explain::{Explanation, Question},
        pools::PoolStats,
    },
    simulate::offline_view,
};
use shaper_policy::{
    model::calendar::Moment,
    syntax::{
        meta,
        meta::{CgroupPath, Unit},
        values::{Directions, Dscp, Proto},
    },
};

use super::{Global, flags::policy_from, flows::level, output::lines, quota::amount};
use crate::api::client::Request;

const HEADERS: &str = "The packet";
const PATH: &str = "Its way through the host";

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    packet: PacketFlags,
    /// Ask a policy file, with all its buckets empty, and not the daemon
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(clap::Args)]
struct PacketFlags {
    /// The source address
    #[arg(long, value_name = "ADDRESS", help_heading = HEADERS)]
    src: IpAddr,
    /// The destination address
    #[arg(long, value_name = "ADDRESS", help_heading = HEADERS)]
    dst: IpAddr,
    /// The IP protocol [default: tcp]
    #[arg(long, help_heading = HEADERS)]
    proto: Option<Proto>,
    /// The source port [default: one that no rule names]
    #[arg(long, value_name = "PORT", help_heading = HEADERS)]
    sport: Option<u16>,
    /// The destination port [default: one that no rule names]
    #[arg(long, value_name = "PORT", help_heading = HEADERS)]
    dport: Option<u16>,
    /// The outer VLAN id
    #[arg(long, value_parser = clap::value_parser!(u16).range(..4096), value_name = "ID", help_heading = HEADERS)]
    vlan: Option<u16>,
    /// The DSCP value [default: 0]
    #[arg(long, help_heading = HEADERS)]
    dscp: Option<Dscp>,
    /// It is a SYN that opens a connection
    #[arg(long, help_heading = HEADERS)]
    tcp_syn: bool,
    /// It is a fragment after the first
    #[arg(long, conflicts_with_all = ["sport", "dport", "tcp_syn"], help_heading = HEADERS)]
    fragment: bool,
    /// The interface that it crosses [default: the first]
    #[arg(long, value_name = "IFACE", help_heading = PATH)]
    interface: Option<String>,
    /// ingress or egress [default: ingress]
    #[arg(long, help_heading = PATH)]
    direction: Option<Directions>,
    /// The length of the frame [default: 1514]
    #[arg(long, value_name = "BYTES", help_heading = HEADERS)]
    size: Option<u16>,
    /// The id of its tunnel; the other flags then describe the inner packet
    #[arg(long, value_name = "ID", help_heading = HEADERS)]
    vni: Option<u32>,
    /// Its firewall mark [default: 0]
    #[arg(long, value_parser = |text: &str| meta::number(text).ok_or("write one like 7 or 0x100"), help_heading = PATH)]
    mark: Option<u32>,
    /// The cgroup of its socket
    #[arg(long, value_name = "PATH", help_heading = PATH)]
    cgroup: Option<CgroupPath>,
    /// The systemd unit of its socket; it counts as in system.slice, unless a rule has found it elsewhere
    #[arg(long, conflicts_with = "cgroup", help_heading = PATH)]
    unit: Option<Unit>,
}

impl Arguments {
    pub fn run(self, global: &Global) -> Result<()> {
        let packet = self.packet;
        let question = Question {
            src: packet.src,
            dst: packet.dst,
            proto: packet.proto,
            sport: packet.sport,
            dport: packet.dport,
            vlan: packet.vlan,
            dscp: packet.dscp,
            tcp_syn: packet.tcp_syn,
            fragment: packet.fragment,
            interface: packet.interface,
            direction: packet.direction,
            size: packet.size,
            vni: packet.vni,
            mark: packet.mark,
            cgroup: packet.cgroup,
            unit: packet.unit,
        };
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
        let PoolStats { name, rate, overload, threshold, share, .. } = pool;
        let score = explanation.priority.unwrap_or_default();
        let share = share.map(|it| format!("; a share of its {rate} is {it}")).unwrap_or_default();
        said.push(format!(
            "{heading:8} {name}: {overload}% overloaded, shedding scores above {threshold}; this has {score}{share}"
        ));
    }
    if let Some(rank) = &explanation.flood_rank {
        said.push(format!("flood    the pool is under attack, and ranks this source as `{rank}`"));
    }
    if let Some(ban) = &explanation.ban {
        let reason =
            if ban.reason.is_empty() { String::new() } else { format!(": {}", ban.reason) };
        said.push(format!("ban      {} ({}){reason}", ban.address, super::ban::time_left(ban)));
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
