//! Prometheus metrics. Series grow with the policy, and never with the traffic.

mod families;

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};
use shaper_common::abi::{
    counters::{Counter, HostCounter, Verdict},
    quota::{SLOTS, Usage},
    side::Side,
};
use shaper_datapath::attach::queues;
use shaper_engine::{
    clock::now,
    quality::{ALL_SUBSCRIBERS, End},
    report::{
        attacks::DefenceStatus,
        pools::{PoolStats, Speed},
        quality::Tcp,
        status::FleetStatus,
    },
    view::{View, count::Counts},
};
use shaper_policy::{
    PolicyEntry,
    model::subject::Kind,
    syntax::{
        quantity::{Rate, Unit},
        sides::side_name,
    },
};

use self::families::FAMILIES;
use crate::daemon::handle::{Handle, Snapshot};

/// Stands for all subscribers, unless each has series of its own. No name can be empty.
const SUBSCRIBERS: &str = "";

/// The values of each family, by their labels.
#[derive(Default)]
struct Samples(HashMap<String, BTreeMap<Vec<String>, f64>>);

impl Samples {
    fn cell(&mut self, family: &str, labels: &[&str]) -> &mut f64 {
        let labels = labels.iter().map(|label| (*label).into()).collect();
        self.0.entry(family.into()).or_default().entry(labels).or_default()
    }

    fn add(&mut self, family: &str, labels: &[&str], value: u64) {
        *self.cell(family, labels) += value as f64;
    }

    /// `stem` begins the names of two families, one for each unit.
    fn speed(&mut self, stem: &str, labels: &[&str], speed: Speed) {
        let (unit, value) = match speed {
            Speed::BytesPerSecond(value) => ("bytes", value),
            Speed::PacketsPerSecond(value) => ("packets", value),
        };
        *self.cell(&format!("{stem}_{unit}_per_second"), labels) = value;
    }

    fn rate(&mut self, stem: &str, labels: &[&str], rate: Rate) {
        let speed =
            if rate.unit == Unit::Bits { Speed::BytesPerSecond } else { Speed::PacketsPerSecond };
        self.speed(stem, labels, speed(rate.per_second()));
    }

    fn counts(&mut self, rule: &str, direction: &str, counts: Counts) {
        // A reason gets its series with its first drop, but for the usual one, so that alerts see it rise.
        let drops = Verdict::DROPS
            .iter()
            .filter(|it| **it == Verdict::Overflow || counts[**it].packets > 0);
        for (verdict, reason, count) in drops
            .map(|it| ("dropped", it.name(), counts[*it]))
            .chain([("passed", "", counts[Verdict::Pass])])
        {
            self.add("packets_total", &[rule, direction, verdict, reason], count.packets);
            self.add("bytes_total", &[rule, direction, verdict, reason], count.bytes);
        }
        for (family, counter) in [
            ("would_drop_packets_total", Counter::WOULD_DROP),
            ("marked_packets_total", Counter::MARKED),
            ("untracked_packets_total", Counter::UNTRACKED),
            ("clamped_packets_total", Counter::CLAMPED),
            ("unclamped_packets_total", Counter::UNCLAMPED),
        ] {
            self.add(family, &[rule, direction], counts[counter].packets);
        }
    }

    fn entries(&mut self, view: &View) {
        let is_listed = |entry: &PolicyEntry| {
            view.policy.settings.metrics_per_subscriber || !entry.id.is_subscriber()
        };
        for (entry, compiled) in view.entries().filter(|(entry, _)| is_listed(entry)) {
            for side in Side::BOTH {
                let (labels, is_used) =
                    ([entry.name, entry.side_name(side)], entry.sides().any(|it| it == side));
                let counts = view.counts(compiled, side);
                if is_used || counts != Counts::default() {
                    self.counts(labels[0], labels[1], counts);
                }
                let rates = entry
                    .config
                    .buckets
                    .filter(|_| is_used)
                    .map(|sizes| [Some(sizes[side].rate), entry.fields.packet_rate]);
                for rate in rates.into_iter().flatten().flatten() {
                    self.rate("rate", &labels, rate);
                }
            }
        }
        if !view.policy.settings.metrics_per_subscriber && !view.policy.roster.tables.is_empty() {
            for side in Side::BOTH {
                let mut counts = view.counts_of_former_subscribers(side);
                let current = view.entries().filter(|(entry, _)| !is_listed(entry));
                current.for_each(|(_, compiled)| counts += view.counts(compiled, side));
                self.counts(SUBSCRIBERS, side_name(true, side), counts);
            }
        }
        let mut quotas = HashMap::<_, (u64, u64, f64)>::from_iter(
            view.holders()
                .filter(|it| is_listed(&it.entry))
                .map(|it| (it.entry.name, Default::default())),
        );
        for (holder, _, usage) in view.usages(now()) {
            let share = holder.share_used(usage);
            let (keys, spent, highest) = quotas
                .entry(if is_listed(&holder.entry) { holder.entry.name } else { SUBSCRIBERS })
                .or_default();
            let is_spent = share >= 1.0 || usage.schedule.get() & Usage::SPENT != 0;
            (*keys, *spent, *highest) =
                (*keys + 1, *spent + u64::from(is_spent), highest.max(share));
        }
        for (rule, (keys, spent, highest)) in quotas {
            self.add("quota_keys", &[rule], keys);
            self.add("quota_keys_spent", &[rule], spent);
            *self.cell("quota_highest_use_ratio", &[rule]) = highest;
        }
    }

    fn host(&mut self, snapshot: &Snapshot) -> Result<()> {
        let view = &snapshot.view;
        for (family, counter) in [
            ("unmatched_packets_total", HostCounter::Unmatched),
            ("malformed_packets_total", HostCounter::Malformed),
            ("flow_table_evictions_total", HostCounter::Evicted),
            ("quota_untracked_packets_total", HostCounter::NoQuotaSlot),
            ("banned_packets_total", HostCounter::Banned),
            ("challenges_total", HostCounter::Challenge),
            ("challenges_answered_total", HostCounter::Proof),
            ("bypass_frames_total", HostCounter::Bypassed),
            ("bypass_lost_frames_total", HostCounter::BypassLost),
            ("reload_failures_total", HostCounter::FailedReload),
            ("events_lost_total", HostCounter::LostEvent),
        ] {
            self.add(family, &[], view.host_count(counter).packets);
        }
        for (outcome, counter) in [
            ("followed", HostCounter::Connection),
            ("one_way", HostCounter::OneWay),
            ("without_slot", HostCounter::NoConnectionSlot),
        ] {
            self.add("handshakes_total", &[outcome], view.host_count(counter).packets);
        }
        self.add("subscribers", &[], view.policy.roster.count() as u64);
        self.add("flow_table_slots", &[], view.policy.settings.max_flows.into());
        self.add("flow_table_active", &[], view.estimate_flows(now()) as u64);
        self.add(
            "quota_table_slots",
            &[],
            view.memory.quotas.as_ref().map_or(0, |table| table.len() * SLOTS) as u64,
        );
        for pool in &view.policy.pools {
            if pool.has_rate {
                self.rate("pool_rate", &[&pool.name], pool.rates[0]);
            }
            self.add("pool_info", &[&pool.name, pool.parent().unwrap_or_default()], 1);
        }
        for PoolStats {
            name, direction, rate, share, overload, threshold, passed, dropped, ..
        } in &PoolStats::all(view, now())
        {
            *self.cell("pool_overload_ratio", &[name, direction]) = overload / 100.0;
            *self.cell("pool_threshold", &[name, direction]) = *threshold;
            for (verdict, count) in [("passed", passed), ("dropped", dropped)] {
                self.add("pool_packets_total", &[name, direction, verdict], count.packets);
                self.add("pool_bytes_total", &[name, direction, verdict], count.bytes);
            }
            rate.inspect(|rate| self.rate("pool_limit", &[name, direction], *rate));
            share.inspect(|share| self.speed("pool_share", &[name, direction], *share));
        }
        for attachment in &snapshot.attachments {
            self.add(
                "interface_attached",
                &[&attachment.name, &attachment.hook.to_string()],
                attachment.error.is_none().into(),
            );
            if let Some(bypass) = &attachment.bypass {
                self.add("bypass_active", &[&attachment.name], bypass.active.into());
            }
        }
        for queue in queues::stats(&snapshot.attachments)? {
            self.add("queue_dropped_packets_total", &[&queue.device], queue.dropped);
        }
        Ok(())
    }

    fn defence(&mut self, daemon: &Handle, view: &View) {
        let DefenceStatus { learned, save_error } = daemon.defence.status(view);
        self.add("attack_save_failing", &[], save_error.is_some().into());
        for it in &learned {
            *self.cell("learned_limit_packets_per_second", &[&it.pool, &it.direction]) =
                it.limit_packets_per_second;
        }
        for pool in view.policy.pools.iter().filter(|pool| pool.is_defended()) {
            for family in ["attack_active", "attack_packets_per_second", "attacks_total"] {
                for side in Side::BOTH {
                    self.add(family, &[&pool.name, pool.side_name(side)], 0);
                }
            }
        }
        for ((pool, direction), total) in &daemon.defence.tracker().totals {
            self.add("attacks_total", &[pool, direction], *total);
        }
        for attack in daemon.attacks() {
            let labels = [&*attack.pool, &attack.direction];
            self.add("attack_active", &labels, 1);
            *self.cell("attack_packets_per_second", &labels) = attack.packets_per_second;
        }
        let bans = daemon.bans.status();
        self.add("bans", &["manual"], bans.manual as u64);
        self.add("bans", &["automatic"], bans.automatic as u64);
        self.add("ban_table_full", &[], bans.table_full.into());
        self.add("ban_save_failing", &[], bans.save_error.is_some().into());
    }

    /// `prefix` begins the names of its families.
    fn tcp(&mut self, prefix: &str, name: &str, tcp: &Tcp) {
        for (end, it) in End::BOTH.into_iter().filter_map(|end| Some((end, tcp.rtt.at(end)?))) {
            for (quantile, ms) in [("0.5", it.p50_ms), ("0.95", it.p95_ms)] {
                *self.cell(&format!("{prefix}rtt_seconds"), &[name, end.name(), quantile]) =
                    ms / 1e3;
            }
        }
        for (direction, it) in tcp.each_way() {
            for (cause, share) in
                [("shaper", it.by_shaper), ("near", it.lost_near), ("far", it.lost_far)]
            {
                *self.cell(&format!("{prefix}retransmit_ratio"), &[name, direction, cause]) = share;
            }
            *self.cell(&format!("{prefix}reordered_ratio"), &[name, direction]) = it.reordered;
        }
    }

    fn quality(&mut self, daemon: &Handle, View { policy, .. }: &View) {
        let each = policy.settings.metrics_per_subscriber;
        let entries = policy.entries().take(if each { usize::MAX } else { policy.rules.len() });
        let entries = entries.map(|it| ("", it.name, it.id, it.has_subscriber_sides()));
        let pools =
            policy.pools.iter().map(|it| ("pool_", &*it.name, it.id(), it.has_subscriber_sides()));
        let all = (!each).then_some(("", SUBSCRIBERS, ALL_SUBSCRIBERS, true));
        for (prefix, name, id, has_subscriber_sides) in entries.chain(pools).chain(all) {
            let quality = daemon.monitor().recent(id, now()).quality;
            self.tcp(prefix, name, &Tcp::of(&quality, has_subscriber_sides));
        }
        for it in daemon.adaptive_rates() {
            let stem = if it.kind == Kind::Pool { "pool_adaptive_rate" } else { "adaptive_rate" };
            self.speed(stem, &[&it.name, &it.direction], it.rate);
        }
    }

    fn fleet(&mut self, fleet: &FleetStatus) {
        for (purpose, connection) in fleet.connections() {
            self.add("fleet_connected", &[purpose], connection.connected.into());
        }
        for pool in &fleet.shared_pools {
            let labels = [pool.name.as_str(), &pool.direction];
            self.speed("fleet_part", &labels, pool.part);
            self.add("fleet_part_stale", &labels, pool.stale.into());
            self.add("fleet_silent_nodes", &labels, pool.silent.len() as u64);
        }
        self.add("fleet_spooled_events", &[], fleet.spooled);
        self.add("fleet_overflowed_events_total", &[], fleet.overflowed);
    }
}

pub fn render(daemon: &Handle) -> Result<String> {
    let (mut samples, registry, snapshot) =
        (Samples::default(), Registry::new(), daemon.snapshot());
    samples.entries(&snapshot.view);
    samples.host(&snapshot)?;
    samples.quality(daemon, &snapshot.view);
    samples.defence(daemon, &snapshot.view);
    let quotas = daemon.quotas.status();
    samples.add("quota_table_full", &[], quotas.table_full.into());
    samples.add("quota_save_failing", &[], quotas.save_error.is_some().into());
    samples.add("history_save_failing", &[], daemon.history.status().save_error.is_some().into());
    let clamping = *daemon.clamping.borrow();
    samples.add("clamping_one_way", &[], clamping.one_way.into());
    samples.add("connection_table_full", &[], clamping.table_full.into());
    samples.add("reload_refused", &[], daemon.refused_reload.borrow().is_some().into());
    samples.add("changes_save_failing", &[], daemon.change_log.save_error().is_some().into());
    samples.add("tokens_save_failing", &[], daemon.tokens.save_error().is_some().into());
    samples.add("policy_save_failing", &[], daemon.policy_save_error.borrow().is_some().into());
    samples.add("not_restored", &[], daemon.unrestored.list().len() as u64);
    daemon.fleet.borrow().iter().for_each(|fleet| samples.fleet(fleet));
    for (name, labels, help) in FAMILIES {
        let (options, rows) = (
            Opts::new(format!("shaper_{name}"), *help),
            samples.0.remove(*name).unwrap_or_default(),
        );
        if name.ends_with("_total") {
            let family = CounterVec::new(options, labels)?;
            rows.iter().for_each(|(labels, value)| family.with_label_values(labels).inc_by(*value));
            registry.register(Box::new(family))?;
        } else {
            let family = GaugeVec::new(options, labels)?;
            rows.iter().for_each(|(labels, value)| family.with_label_values(labels).set(*value));
            registry.register(Box::new(family))?;
        }
    }
    debug_assert!(samples.0.is_empty(), "every family is declared");
    Ok(TextEncoder::new().encode_to_string(&registry.gather())?)
}
