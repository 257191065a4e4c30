//! Turns the eBPF programs' notices into events, and watches for the end of each overload that they
//! report.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;
use serde_json::json;
use shaper_common::{
    abi::{
        bucket::Bucket,
        compiled_policy::CompiledAction,
        counters::{Counter, HostCounter},
        flows::Tag,
        id::Id,
        key::Key,
        notice::{Notice, Topic},
        side::Side,
    },
    classify::Matched,
};
use shaper_datapath::bpf::notices::Notices;
use shaper_engine::{
    clock,
    report::{Count, events::Event, key::FlowKey, pools::PoolStats, quotas::QuotaUse},
    view::{View, machines::InProcess},
};

use super::handle::Handle;

const PERIOD: Duration = Duration::from_secs(1);
/// An episode ends after so many periods with no drop.
const OVER_AFTER: u32 = 2;
const PRESSURE_OVER_AFTER: u32 = 10;
const MOST_EPISODES: usize = 4096;

/// A bucket that has begun to refuse packets.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Subject {
    Flow { id: Id, side: Side, tag: u64 },
    Pool { id: Id, side: Side },
}

struct Episode {
    drops: u64,
    quiet: u32,
    /// The event for its end, which has yet to get its time.
    end: Event,
}

struct Watcher {
    daemon: Handle,
    episodes: HashMap<Subject, Episode>,
    lost: u64,
    /// How many packets have found no slot or evicted another flow, and for how many periods that
    /// number has not risen.
    pressure: (u64, u32),
}

pub async fn watch(daemon: Handle, mut notices: Notices) {
    let pressure = (pressure(&daemon.snapshot().view), PRESSURE_OVER_AFTER);
    let mut watcher = Watcher { daemon, episodes: HashMap::new(), lost: 0, pressure };
    let mut ticks = tokio::time::interval(PERIOD);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            Ok(notice) = notices.next() => drop(watcher.handle_notice(notice)),
            _ = ticks.tick() => watcher.look(notices.lost()),
        }
    }
}

fn pressure(view: &View) -> u64 {
    let rules = view
        .entries()
        .take(view.policy.rules.len())
        .filter(|(entry, _)| entry.config.compiled[0].has(CompiledAction::PER_FLOW));
    let counts = rules
        .flat_map(|(entry, compiled)| entry.sides().map(move |side| view.counts(compiled, side)));
    counts.map(|counts| counts[Counter::UNTRACKED].packets).sum::<u64>()
        + view.host_count(HostCounter::Evicted).packets
        + view.host_count(HostCounter::NoQuotaSlot).packets
}

impl Subject {
    /// The bucket and its drops so far, unless it has gone.
    fn read(self, view: &View) -> Option<(&Bucket, u64)> {
        match self {
            Self::Flow { id, side, tag } => {
                let (entry, compiled) = view.entry(id)?;
                let bucket = view.bucket_of(entry, side, tag)?;
                Some((bucket, view.drops(entry, compiled, side, bucket).packets))
            }
            Self::Pool { id, side } => {
                let bucket = &view
                    .pool_state(view.policy.pools.iter().position(|pool| pool.id() == id)?, side)
                    .bucket;
                Some((bucket, Count::from(&bucket.dropped).packets))
            }
        }
    }
}

impl Watcher {
    /// Gives `None` for a notice about something that the policy no longer has.
    fn handle_notice(&mut self, notice: Notice) -> Option<()> {
        let (view, topic) =
            (self.daemon.snapshot().view.clone(), *Topic::ALL.get(notice.topic as usize)?);
        if topic == Topic::Shedding {
            let (index, side) = view.pool_at(notice.subject as u32)?;
            let PoolStats { name, direction, overload, cause, .. } =
                PoolStats::read(&view, index, side, clock::now());
            let (what, details) = (
                format!("pool `{name}` ({direction})"),
                json!({"pool": name, "direction": direction}),
            );
            let start =
                json!({"pool": name, "direction": direction, "overload": overload, "cause": cause});
            let start = Event::new("shedding_started", format!("{what} is shedding"), start);
            let end = Event::new("shedding_ended", format!("{what} has stopped shedding"), details);
            self.begin(Subject::Pool { id: view.policy.pools[index].id(), side }, start, end);
            return Some(());
        }
        let ((entry, compiled), blocks) = (view.entry(Id(notice.subject))?, view.compiled());
        let side = Matched::new(&blocks, view.header(), &compiled, Side::from_bit(notice.side))?;
        let flow: Key = side.flow_of(&InProcess::dry_run(&view, 0), &notice.key);
        let (rule, key) = (entry.name, FlowKey::new(&view, entry, &flow));
        let whose =
            if key.0.is_empty() { format!("`{rule}`") } else { format!("{key} under `{rule}`") };
        if topic == Topic::Limited {
            let (direction, observe) = (entry.side_name(side.side), entry.config.observe);
            let details =
                json!({"rule": rule, "direction": direction, "key": key, "observe": observe});
            let [start, end] =
                [("flow_limited", "over its limit"), ("flow_released", "under its limit again")]
                    .map(|(kind, how)| {
                        Event::new(kind, format!("{whose} is {how} ({direction})"), details.clone())
                    });
            let Tag(tag) = side.tag(view.header(), &flow);
            self.begin(Subject::Flow { id: entry.id, side: side.side, tag }, start, end);
        } else {
            let holder = view.holder(entry, compiled)?;
            let label = holder.label(&flow);
            let details =
                json!(QuotaUse::new(&view, holder, &label, holder.usage(&label), clock::moment()));
            let (kind, how) = if topic == Topic::QuotaLow {
                ("quota_low", "80% of its")
            } else {
                ("quota_spent", "its")
            };
            self.daemon.announce(Event::new(
                kind,
                format!("{whose} has spent {how} quota"),
                details,
            ));
        }
        Some(())
    }

    fn begin(&mut self, subject: Subject, start: Event, end: Event) {
        if let Some(episode) = self.episodes.get_mut(&subject) {
            episode.quiet = 0;
        } else if self.episodes.len() < MOST_EPISODES {
            self.episodes.insert(subject, Episode { drops: 0, quiet: 0, end });
            self.daemon.announce(start);
        } else {
            self.daemon.count(HostCounter::LostEvent, 1);
        }
    }

    fn look(&mut self, lost: u64) {
        let view = self.daemon.snapshot().view.clone();
        let is_over = |subject: &Subject, episode: &mut Episode| {
            let Some((bucket, drops)) = subject.read(&view) else { return true };
            (episode.quiet, episode.drops) =
                (if drops == episode.drops { episode.quiet + 1 } else { 0 }, drops);
            (episode.quiet >= OVER_AFTER).then(|| bucket.unflag()).is_some()
        };
        for (_, Episode { end, .. }) in self.episodes.extract_if(is_over) {
            self.daemon.announce(Event { time: Timestamp::now(), ..end });
        }

        let ((before, quiet), now) = (self.pressure, pressure(&view));
        if now > before && quiet >= PRESSURE_OVER_AFTER {
            let message =
                "a table has no room for new keys; raise max_flows or max_quota_keys".into();
            self.daemon.announce(Event::new(
                "table_pressure",
                message,
                json!({"packets": now - before}),
            ));
        }
        self.pressure = (now, if now > before { 0 } else { quiet.saturating_add(1) });
        if lost > self.lost {
            self.daemon.count(HostCounter::LostEvent, lost - self.lost);
            self.daemon.announce(Event::lost(
                lost - self.lost,
                "the kernel sends 100 a second of each kind",
            ));
            self.lost = lost;
        }
    }
}
