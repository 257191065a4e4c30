//! What would become of one packet, if it came now.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use shaper_common::{
    abi::{
        ban::Prefix,
        counters::Verdict,
        defence::Rank,
        id::Id,
        key::{Field, Key, traits},
        side::Direction,
        time::TICKS_PER_SECOND,
    },
    classify::Metadata,
    parse::{Packet, Segment, Vni, protocol},
};
use shaper_policy::{
    compile::{Host, name_id},
    model::calendar::Moment,
    refuse,
    syntax::{
        headers::{IcmpType, TcpFlags},
        meta::{CgroupPath, Unit},
        problems::{Problems, suggest},
        ranges::{halves, locate},
        values::{Action, Directions, Dscp, Proto, Value},
    },
};

use super::{
    bans::BanReport, flows::fill_of, key::FlowKey, limit::Limit, pools::PoolStats, quotas::QuotaUse,
};
use crate::view::{View, machines::InProcess};

const CGROUP_ID: u32 = 1;

const HEADERS: &str = "The packet";
const PATH: &str = "Its way through the host";

// A packet, as far as rules can tell it from others. A doc comment would replace the command's help.
#[derive(Clone, Debug, Serialize, Deserialize, clap::Args)]
#[serde(deny_unknown_fields)]
pub struct Question {
    /// The source address
    #[arg(long, value_name = "ADDRESS", help_heading = HEADERS)]
    pub src: IpAddr,
    /// The destination address
    #[arg(long, value_name = "ADDRESS", help_heading = HEADERS)]
    pub dst: IpAddr,
    /// The IP protocol [default: tcp]
    #[arg(long, help_heading = HEADERS)]
    pub proto: Option<Proto>,
    /// The source port [default: one that no rule names]
    #[arg(long, value_name = "PORT", help_heading = HEADERS)]
    pub sport: Option<u16>,
    /// The destination port [default: one that no rule names]
    #[arg(long, value_name = "PORT", help_heading = HEADERS)]
    pub dport: Option<u16>,
    /// The outer VLAN id
    #[arg(long, value_parser = clap::value_parser!(u16).range(..4096), value_name = "ID", help_heading = HEADERS)]
    pub vlan: Option<u16>,
    /// The DSCP value [default: 0]
    #[arg(long, help_heading = HEADERS)]
    pub dscp: Option<Dscp>,
    /// It is a SYN that opens a connection
    #[arg(long, help_heading = HEADERS)]
    #[serde(default)]
    pub tcp_syn: bool,
    /// The TCP flags that it has, such as syn,ack [default: ack, or syn with --tcp-syn]
    #[arg(long, value_name = "FLAGS", help_heading = HEADERS)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tcp_flags: Option<String>,
    /// Its ICMP type, by name or number
    #[arg(long, value_name = "TYPE", help_heading = HEADERS)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub icmp_type: Option<String>,
    /// Its TTL or hop limit [default: 64]
    #[arg(long, help_heading = HEADERS)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ttl: Option<u8>,
    /// It is a fragment after the first
    #[arg(long, conflicts_with_all = ["sport", "dport", "tcp_syn", "tcp_flags", "icmp_type"], help_heading = HEADERS)]
    #[serde(default)]
    pub fragment: bool,
    /// The interface that it crosses [default: the first]
    #[arg(long, value_name = "IFACE", help_heading = PATH)]
    pub interface: Option<String>,
    /// ingress or egress [default: ingress]
    #[arg(long, help_heading = PATH)]
    pub direction: Option<Directions>,
    /// The length of the frame [default: 1514]
    #[arg(long, visible_alias = "length", value_name = "BYTES", help_heading = HEADERS)]
    pub size: Option<u16>,
    /// The id of its tunnel; the other flags then describe the inner packet
    #[arg(long, value_name = "ID", help_heading = HEADERS)]
    pub vni: Option<u32>,
    /// Its firewall mark [default: 0]
    #[arg(long, value_parser = |text: &str| shaper_policy::syntax::meta::number(text).ok_or("write one like 7 or 0x100"), help_heading = PATH)]
    pub mark: Option<u32>,
    /// The cgroup of its socket
    #[arg(long, value_name = "PATH", help_heading = PATH)]
    pub cgroup: Option<CgroupPath>,
    /// The systemd unit of its socket; it counts as in system.slice, unless a rule has found it elsewhere
    #[arg(long, conflicts_with = "cgroup", help_heading = PATH)]
    pub unit: Option<Unit>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Explanation {
    pub interface: Option<String>,
    pub rule: Option<String>,
    pub action: Action,
    pub observe: bool,
    pub direction: String,
    pub key: Option<FlowKey>,
    #[serde(flatten)]
    pub limit: Option<Limit>,
    pub level: Option<f64>,
    pub quota: Option<QuotaUse>,
    pub pool: Option<PoolStats>,
    /// The pools above that one, up to the root.
    pub parents: Vec<PoolStats>,
    pub priority: Option<u32>,
    /// Its rank, while a limit on its way is flooded.
    pub flood_rank: Option<String>,
    /// How long it would wait.
    pub delay_seconds: f64,
    /// `pass` or `drop`.
    pub verdict: String,
    /// Why it is dropped, or would be if the rule did not just observe.
    pub reason: Option<String>,
    /// The pool that is the cause, if the reason is `pool` or `shed`.
    pub dropped_by: Option<String>,
    /// The cause, if the reason is `banned`.
    pub ban: Option<BanReport>,
}

impl Question {
    /// Also gives the prefix of the ban that drops the packet, if any. Only the daemon can describe
    /// that ban.
    pub fn answer(
        &self,
        view: &View,
        moment: Moment,
    ) -> Result<(Explanation, Option<Prefix>), Problems> {
        let (now, cgroup) = (moment.ticks, self.cgroup(view)?);
        // The policy in force knows only the cgroups that exist, and not all of those.
        let with_cgroup = cgroup.as_ref().map(|path| {
            let cgroups = vec![(CGROUP_ID, path.clone())];
            view.moved_to(Host { cgroups, ..view.host.clone() }, moment)
        });
        let view = with_cgroup.as_ref().unwrap_or(view);
        let interface = self.interface(view)?;
        let mut metadata = self.metadata(view, interface.map(|it| &*it.1), cgroup.as_deref())?;
        let mut packet = self.packet(interface.map_or(0, |it| it.0))?;

        let machine = InProcess::dry_run(view, now);
        let ruling = machine.decide(&mut packet, &mut metadata);
        let mut explanation = Explanation {
            interface: interface.map(|it| it.1.clone()),
            action: Action::Pass,
            direction: self.direction.unwrap_or(Directions::Ingress).to_string(),
            flood_rank: machine.last_job().flood_rank().map(|rank| rank_name(rank).into()),
            delay_seconds: ruling.departure.saturating_sub(now) as f64 / TICKS_PER_SECOND as f64,
            verdict: if ruling.passes() { "pass" } else { "drop" }.into(),
            reason: (ruling.verdict != Verdict::Pass).then(|| ruling.verdict.name().into()),
            ..Explanation::default()
        };
        if matches!(ruling.verdict, Verdict::Pool | Verdict::Shed) {
            let slot = machine.last_job().culprit(&view.compiled()).map(|level| level.slot);
            let culprit = slot.and_then(|slot| view.pool_at(slot));
            explanation.dropped_by = culprit.map(|(pool, _)| view.policy.pools[pool].name.clone());
        }

        let banned = (ruling.verdict == Verdict::Banned).then(|| machine.last_job().banned);
        let found = machine.with_side(&packet, &metadata, |side, flow| {
            (Id(side.entry.id), side.side, flow, side.tag(view.header(), &flow))
        });
        let Some((id, side, flow, tag)) = found else { return Ok((explanation, banned)) };
        let (entry, compiled) = view.entry(id).expect("what is compiled is in the policy");
        let config = entry.config;
        explanation.rule = Some(entry.name.into());
        explanation.direction = entry.side_name(side).into();
        (explanation.action, explanation.observe) = (config.action, config.observe);
        explanation.quota = view.holder(entry, compiled).map(|holder| {
            let label = holder.label(&flow);
            QuotaUse::new(view, holder, &label, holder.usage(&label), moment)
        });
        let is_spent = explanation.quota.as_ref().is_some_and(|quota| quota.remaining == 0);
        let then = config.extras.then.filter(|_| is_spent).map(|(size, _)| size);
        let burst = view.burst_left(entry, side, now);
        if let Some(size) = then.or(burst).or(config.buckets.map(|sizes| sizes[side])) {
            let bucket = view.bucket_of(entry, side, tag.0);
            explanation.key = Some(FlowKey::new(view, entry, &flow));
            explanation.limit = Some(size.into());
            explanation.level =
                Some(bucket.map_or(0.0, |bucket| fill_of(view, entry, side, bucket, now)));
        }
        if let Some(share) = &config.extras.pool {
            explanation.priority = Some(share.score);
            let own = view.policy.pool_index(&share.name);
            let direction = Direction::from_bit(packet.key.is_egress().into());
            let mut path = own.into_iter().flat_map(|pool| view.policy.lineage(pool)).map(|pool| {
                let side = view.policy.pools[pool].side_for(side, direction);
                PoolStats::read(view, pool, side, now)
            });
            (explanation.pool, explanation.parents) = (path.next(), path.collect());
        }
        Ok((explanation, banned))
    }

    fn interface<'a>(&self, view: &'a View) -> Result<Option<&'a (u32, String)>, Problems> {
        let Some(name) = &self.interface else { return Ok(view.host.interfaces.first()) };
        view.host.interfaces.iter().find(|it| it.1 == *name).map(Some).ok_or_else(|| {
            let hint = suggest(name, view.host.interfaces.iter().map(|it| it.1.as_str()));
            Problems::of(format!("no interface named `{name}` is limited; {hint}"))
        })
    }

    fn cgroup(&self, view: &View) -> Result<Option<String>, Problems> {
        let has_socket = self.direction == Some(Directions::Egress)
            || (self.vni.is_none()
                && self.proto.is_none_or(|it| [protocol::TCP, protocol::UDP].contains(&it.0)));
        Ok(match (&self.cgroup, &self.unit) {
            (Some(_), _) | (_, Some(_)) if !has_socket => {
                refuse!("on the way in, only TCP and UDP outside a tunnel have a cgroup");
            }
            (Some(_), Some(_)) => refuse!("give a cgroup or a unit, not both"),
            (None, Some(unit)) => {
                let running = view.host.cgroups.iter().map(|it| &it.1).filter(|it| unit.owns(it));
                Some(running.min().cloned().unwrap_or_else(|| unit.usual_cgroup().0))
            }
            (path, None) => path.clone().map(|path| path.0),
        })
    }

    fn metadata(
        &self,
        view: &View,
        interface: Option<&str>,
        cgroup: Option<&str>,
    ) -> Result<Metadata, Problems> {
        let section = interface.and_then(|name| view.policy.interface(name));
        if let Some(section) = section.filter(|it| self.vni.is_some() && it.tunnels.is_empty()) {
            let name = &section.name;
            refuse!("no packet has a vni, as interface `{name}` has no `tunnels`");
        }
        Ok(Metadata {
            vni: self.vni.map_or(Vni::NONE, Vni::new),
            mark: self.mark.unwrap_or(0),
            cgroup: cgroup.map_or(0, |_| CGROUP_ID),
            cgroup_name: cgroup.map_or(0, name_id),
            ..Metadata::default()
        })
    }

    /// Its TCP flags, or its ICMP type.
    fn kind(&self, proto: u8) -> Result<Option<u8>, Problems> {
        if let Some(text) = &self.icmp_type {
            let IcmpType(types) = text.parse().map_err(Problems::of)?;
            let kind = types[usize::from(self.src.is_ipv6())];
            return kind
                .map(Some)
                .ok_or_else(|| Problems::of(format!("only the other IP version has `{text}`")));
        }
        Ok(match &self.tcp_flags {
            Some(text) => {
                TcpFlags::read(&text.as_str().into()).map_err(Problems::of)?.bytes().next()
            }
            None if proto != protocol::TCP || self.fragment => None,
            None => Some(if self.tcp_syn { Segment::SYN } else { Segment::ACK }),
        })
    }

    fn packet(&self, interface: u32) -> Result<Packet, Problems> {
        let ((family, src), (dst_family, dst)) = (locate(self.src), locate(self.dst));
        let icmp = if self.src.is_ipv6() { protocol::ICMPV6 } else { protocol::ICMP };
        let usual = if self.icmp_type.is_some() { icmp } else { protocol::TCP };
        let proto = self.proto.map_or(usual, |proto| proto.0);
        let kind = self.kind(proto)?;
        let is_syn = proto == protocol::TCP
            && kind.is_some_and(|flags| flags & (Segment::SYN | Segment::ACK) == Segment::SYN);
        let has_ports = self.sport.is_some() || self.dport.is_some();
        let faults = [
            (family != dst_family, "src and dst must both be IPv4 or both IPv6"),
            (
                self.direction == Some(Directions::Both),
                "one packet has one direction: ingress or egress",
            ),
            (
                has_ports && ![protocol::TCP, protocol::UDP].contains(&proto),
                "only TCP and UDP have ports",
            ),
            (self.tcp_syn && proto != protocol::TCP, "only TCP has SYNs"),
            (self.tcp_flags.is_some() && proto != protocol::TCP, "only TCP has flags"),
            (self.tcp_syn && !is_syn, "a SYN that opens a connection has `syn` and no `ack`"),
            (self.icmp_type.is_some() && proto != icmp, "only ICMP has types, and ICMPv6 in IPv6"),
            (self.vlan.is_some_and(|id| id >= 4096), "VLAN ids go up to 4095"),
        ];
        if let Some((_, fault)) = faults.iter().find(|(found, _)| *found) {
            return Err(Problems::of(*fault));
        }
        let mut key = Key { src: halves(src), dst: halves(dst), ..Key::default() };
        key.mark(Field::FAMILY, family as u64);
        key.mark(Field::INTERFACE, interface.into());
        key.fill(Field::PROTO, proto.into());
        key.fill(Field::DSCP, self.dscp.map_or(0, |dscp| dscp.0).into());
        key.fill(Field::TTL, self.ttl.unwrap_or(64).into());
        kind.inspect(|kind| key.fill(Field::KIND, (*kind).into()));
        for (field, value) in
            [(Field::SPORT, self.sport), (Field::DPORT, self.dport), (Field::VLAN, self.vlan)]
        {
            value.inspect(|value| key.fill(field, (*value).into()));
        }
        let egress = self.direction == Some(Directions::Egress);
        for (has, bit) in [
            (is_syn, traits::OPENING_SYN),
            (self.fragment, traits::LATER_FRAGMENT),
            (egress, traits::EGRESS),
        ] {
            key.mark(Field::TRAITS, if has { bit } else { 0 });
        }
        Ok(Packet {
            key,
            bytes: self.size.unwrap_or(1514).into(),
            segments: 1,
            ..Packet::default()
        })
    }
}

fn rank_name(rank: Rank) -> &'static str {
    match rank {
        Rank::Suspect | Rank::ReturningSuspect => "suspect",
        Rank::Stranger => "stranger",
        Rank::Returning => "returning",
        Rank::Regular => "regular",
        Rank::Established | Rank::LongStanding => "established",
        Rank::Proven => "proven",
    }
}
