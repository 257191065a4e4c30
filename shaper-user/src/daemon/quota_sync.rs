//! Keeps what keys have used of their quotas on disk, for when the kernel has forgotten it.
//!
//! The kernel's count is the true one for as long as it exists. A record is read back only into a
//! usage whose period is not running.

use std::{path::Path, sync::Mutex, thread, time::Duration};

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable};
use foldhash::{HashMap, HashSet};
use redb::{ReadableTable, TableDefinition};
use shaper_common::abi::{
    key::{Field, Key},
    time::{TICKS_PER_SECOND, Ticks},
};
use tracing::error;

use super::handle::Handle;
use crate::{
    datapath::view::{View, moment},
    host,
    policy::model::calendar::Moment,
    state::database::Database,
};
use shaper_common::abi::id::Id;

const FORMAT_VERSION: u32 = 1;
const USAGES: TableDefinition<Name, [u64; 7]> = TableDefinition::new("usages");
const INTERFACES: TableDefinition<u32, &str> = TableDefinition::new("interfaces");
const PERIOD: Duration = Duration::from_secs(1);
const TICKS_PER_MS: u64 = TICKS_PER_SECOND / 1000;

/// The id of a rule or subscriber, then the label of a key. Both follow from names.
type Name = [u64; 7];

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Record {
    state: State,
    /// A digest of the boot whose clock the ticks are on.
    boot: u64,
    saved_at: Ticks,
    saved_at_wall_ms: u64,
}

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
struct State {
    used: u64,
    granted: u64,
    schedule: u64,
    ends_at: Ticks,
}

impl Record {
    /// After a reboot only the wall clock tells how long ago it was saved. One that has been set
    /// back is not believed.
    fn end(&self, boot: u64, now: Moment) -> Ticks {
        if self.boot == boot {
            return self.state.ends_at;
        }
        let ms_since =
            (now.wall.as_millisecond().max(0) as u64).saturating_sub(self.saved_at_wall_ms);
        now.ticks
            + self
                .state
                .ends_at
                .saturating_sub(self.saved_at)
                .saturating_sub(ms_since.saturating_mul(TICKS_PER_MS))
    }
}

pub struct QuotaSync {
    boot: u64,
    database: Database,
    saved: Mutex<HashMap<Name, State>>,
}

fn name(id: Id, label: Key) -> Name {
    let [a, b, c, d, e, f]: [u64; 6] = bytemuck::cast(label);
    [id.0, a, b, c, d, e, f]
}

fn label_in(name: &Name) -> Key {
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&name[1..]))
}

fn interface_in(name: &Name) -> u32 {
    label_in(name).get(Field::INTERFACE) as u32
}

impl QuotaSync {
    pub fn new(data_dir: &Path) -> Result<Self> {
        let boot = xxhash_rust::xxh3::xxh3_64(host::boot_id()?.as_bytes());
        let database = Database::new(data_dir.join("quotas.redb"), FORMAT_VERSION, |transaction| {
            transaction.open_table(USAGES)?;
            transaction.open_table(INTERFACES)?;
            Ok(())
        });
        Ok(Self { boot, database, saved: Mutex::default() })
    }

    /// Gives the quotas that `view` has and `before` lacks what they had used.
    pub fn restore(&self, view: &View, before: Option<&View>) -> Result<()> {
        let known: HashSet<_> = before
            .iter()
            .flat_map(|it| it.holders())
            .map(|it| (it.entry.id, it.is_keyed()))
            .collect();
        let new = view.holders().filter(|it| !known.contains(&(it.entry.id, it.is_keyed())));
        let holders: HashMap<_, _> = new.map(|holder| (holder.entry.id, holder)).collect();
        if holders.is_empty() {
            return Ok(());
        }
        let (now, mut saved) = (moment(), self.saved.lock().expect("saving does not panic"));
        self.database.read(|transaction| {
            for row in transaction.open_table(INTERFACES)?.iter()? {
                view.memory.names.learn(row?.1.value());
            }
            for row in transaction.open_table(USAGES)?.iter()? {
                let (name, record) = row.map(|(name, record)| {
                    (name.value(), bytemuck::cast::<_, Record>(record.value()))
                })?;
                let (label, ends_at) = (label_in(&name), record.end(self.boot, now));
                // So that `save` deletes it once its period is over.
                saved.entry(name).or_insert(State { ends_at, ..record.state });
                let holder = holders.get(&Id(name[0]));
                let holder = holder.filter(|it| ends_at > now.ticks && it.label(&label) == label);
                let usage = holder.and_then(|holder| holder.usage(&label, Some(now.ticks)));
                if let Some(usage) = usage.filter(|usage| usage.ends_at.get() <= now.ticks) {
                    usage.used.set(record.state.used);
                    usage.granted.set(record.state.granted);
                    usage.schedule.set(record.state.schedule);
                    usage.ends_at.set(ends_at);
                }
            }
            Ok(())
        })
    }

    /// Writes what has changed since the last time, and returns once that is on the disk.
    pub fn save(&self, view: &View) -> Result<()> {
        let (now, mut saved) = (moment(), self.saved.lock().expect("saving does not panic"));
        let states = view.usages(now.ticks).map(|(holder, label, usage)| {
            let [used, granted, schedule, ends_at] =
                [&usage.used, &usage.granted, &usage.schedule, &usage.ends_at].map(|it| it.get());
            (name(holder.entry.id, label), State { used, granted, schedule, ends_at })
        });
        let changed = Vec::from_iter(states.filter(|(name, state)| saved.get(name) != Some(state)));
        let over = saved.iter().filter(|(_, state)| state.ends_at <= now.ticks);
        let over = Vec::from_iter(over.map(|(name, _)| *name));
        if changed.is_empty() && over.is_empty() {
            return Ok(());
        }
        let (boot, saved_at, saved_at_wall_ms) =
            (self.boot, now.ticks, now.wall.as_millisecond().max(0) as u64);
        let written = self.database.write(|transaction| {
            let mut usages = transaction.open_table(USAGES)?;
            over.iter().try_for_each(|name| usages.remove(name).map(drop))?;
            for &(name, state) in &changed {
                let record = Record { state, boot, saved_at, saved_at_wall_ms };
                usages.insert(name, bytemuck::cast::<_, [u64; 7]>(record))?;
            }
            let mut interfaces = transaction.open_table(INTERFACES)?;
            for id in HashSet::from_iter(changed.iter().map(|(name, _)| interface_in(name))) {
                view.memory.names.of(id).map(|name| interfaces.insert(id, &*name)).transpose()?;
            }
            Ok(())
        });
        written.context("cannot save the quotas")?;
        saved.retain(|_, state| state.ends_at > now.ticks);
        saved.extend(changed);
        Ok(())
    }

    /// Saves once a second for as long as the process lives.
    pub fn keep_saving(&self, daemon: &Handle) {
        let (mut is_failing, mut slept) = (false, host::time_suspended());
        loop {
            thread::sleep(PERIOD);
            let view = daemon.snapshot().view.clone();
            // The buckets' clock stands still in a suspend, and periods must not.
            let nap = host::time_suspended().saturating_sub(slept);
            if nap > PERIOD {
                slept += nap;
                for (.., usage) in view.usages(0) {
                    usage.ends_at.set(
                        usage.ends_at.get().saturating_sub(nap.as_millis() as u64 * TICKS_PER_MS),
                    );
                }
                daemon.refresh_calendar();
            }
            let saved = if view.policy.has_quotas() { self.save(&view) } else { Ok(()) };
            if !is_failing && let Err(error) = &saved {
                error!("{error:#}");
            }
            is_failing = saved.is_err();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_goes_on_after_a_reboot_whatever_the_wall_clock_says() {
        let state = State { used: 1, granted: 0, schedule: 0, ends_at: 1060 * TICKS_PER_SECOND };
        let record = Record {
            state,
            boot: 1,
            saved_at: 1000 * TICKS_PER_SECOND,
            saved_at_wall_ms: 5_000_000,
        };
        let end = |boot, wall| {
            record.end(boot, Moment { ticks: 0, wall: jiff::Timestamp::from_second(wall).unwrap() })
                / TICKS_PER_SECOND
        };
        assert_eq!([end(2, 5010), end(2, 5060), end(2, 0), end(1, 9999)], [50, 0, 60, 1060]);
    }
}
