//! Bans: state that people, jails, rules and other nodes add to, and that outlasts any policy.
//!
//! A change goes into the kernel first and onto the disk second, so a full disk cannot keep an
//! offender in. None of this involves the thread that changes the policy.

pub mod by_hand;
mod list;
pub mod own_addresses;
mod saving;
#[cfg(feature = "fleet")]
mod sharing;
mod table;
mod unbans;

use std::{
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use serde_json::{Value as Json, json};
use shaper_common::abi::{
    ban::{Origin, Prefix},
    counters::HostCounter,
};
use shaper_datapath::Datapath;
use shaper_engine::{
    clock::moment,
    report::{
        bans::{BanReport, BanStatus, Bans as Listing, NetworkName, net_of, placed, prefix_of},
        events::Event,
    },
    text::counted,
    view::View,
};
use shaper_policy::{Policy, syntax::values::Net};
use tokio::sync::Notify;
use tracing::{error, info, warn};

pub use self::saving::SavedBans;
use self::{by_hand::distinct, list::BanList, saving::Disk, table::Table};
use super::{events::Events, mutex::lock};

const PERIOD: Duration = Duration::from_millis(250);
const MOST_ADDRESSES_IN_AN_EVENT: usize = 100;

pub struct Bans {
    list: Mutex<BanList>,
    /// Held from reading the list until that is on the disk.
    disk: Mutex<Disk>,
    status: Mutex<BanStatus>,
    events: Events,
    /// Notified when the kernel has banned a source.
    pub made: Notify,
}

impl Bans {
    pub(super) fn restore(
        SavedBans { disk, bans, unbans }: SavedBans,
        datapath: &Datapath,
        policy: &Policy,
        events: Events,
    ) -> Result<Self> {
        let bans = Self {
            list: BanList::restore(datapath.maps.bans.clone(), bans, unbans, moment())?.into(),
            disk: disk.into(),
            status: Mutex::default(),
            events,
            made: Notify::new(),
        };
        bans.catch_up(policy).map(drop)?;
        bans.status().restore_warning().inspect(|warning| warn!("{warning}"));
        Ok(bans)
    }

    pub fn status(&self) -> BanStatus {
        lock(&self.status).clone()
    }

    /// All bans, or those that overlap a prefix. Those that have dropped most come first.
    pub fn report(&self, around: Option<Net>, top: usize, policy: &Policy) -> Result<Listing> {
        let mut list = self.catch_up(policy)?;
        let bans = match around.map(prefix_of) {
            Some(prefix) => list.overlapping(prefix).collect(),
            None => {
                list.tables_mut().into_iter().try_for_each(Table::read_counts)?;
                list.tables().into_iter().flat_map(Table::all).collect()
            }
        };
        drop(list);
        Ok(Listing::of(bans, top, moment()))
    }

    /// The longest of the bans on exactly this prefix.
    pub fn find(&self, prefix: Prefix, policy: &Policy) -> Result<Option<BanReport>> {
        let list = self.catch_up(policy)?;
        let bans = list.tables().into_iter().flat_map(|table| table.read(prefix));
        Ok(bans.max_by_key(|it| it.1.until).map(|(_, ban)| BanReport::new(prefix, &ban, moment())))
    }

    /// Adopts the kernel's new bans and saves the list, for as long as the process lives.
    pub(super) fn keep_up(&self, view: impl Fn() -> Arc<View>) {
        let refused = || view().host_count(HostCounter::NoBanSlot);
        let (mut before, mut save_at) = (refused(), Instant::now());
        loop {
            thread::sleep(PERIOD);
            let caught_up = self.catch_up(&view().policy).map(|it| it.automatic.count());
            let is_full = caught_up
                .inspect_err(|error| error!("{error:#}"))
                .is_ok_and(|count| count >= Origin::Automatic.capacity() as usize);
            let is_full = is_full | (std::mem::replace(&mut before, refused()) != before);
            if !std::mem::replace(&mut lock(&self.status).table_full, is_full) && is_full {
                warn!("{}", BanStatus::TABLE_FULL);
            }
            // Each attempt goes through all that is unsaved or unread, so failures get a fifth of the time.
            let started = Instant::now();
            if started >= save_at && (self.save().is_err() || lock(&self.disk).is_unread) {
                save_at = started + 5 * started.elapsed();
            }
        }
    }

    /// Saves all, with what each has dropped.
    pub(super) fn save_all(&self, policy: &Policy) -> Result<()> {
        self.catch_up(policy)?.tables_mut().into_iter().try_for_each(Table::read_counts)?;
        self.save()
    }

    /// Gives the list, with the kernel's new bans and without those that have ended.
    fn catch_up(&self, policy: &Policy) -> Result<MutexGuard<'_, BanList>> {
        let (mut list, now) = (lock(&self.list), moment());
        let mut new = list.adopt_new(policy, now)?;
        new.sort_by(|a, b| a.0.cmp(&b.0));
        for of_a_rule in new.chunk_by(|a, b| a.0 == b.0) {
            let (rule, prefixes) =
                (&of_a_rule[0].0, Vec::from_iter(of_a_rule.iter().map(|it| it.1)));
            self.announce(
                "banned",
                &prefixes,
                &format!("banned by rule `{rule}`"),
                json!({"rule": rule}),
            );
            self.made.notify_one();
        }
        let ended =
            distinct(list.tables_mut().into_iter().flat_map(|table| table.expire(now.ticks)));
        self.announce_free(&list, &ended, "unbanned, as the time is up", json!({"expired": true}));
        list.tables_mut().into_iter().for_each(Table::admit_waiting);
        self.count(&list);
        Ok(list)
    }

    fn count(&self, list: &BanList) {
        let mut status = lock(&self.status);
        [status.manual, status.automatic] = list.tables().map(Table::count);
        status.not_restored = list.tables().map(Table::count_waiting).iter().sum();
    }

    /// Announces those of the prefixes that have lost their last ban.
    fn announce_free(&self, list: &BanList, prefixes: &[Prefix], what: &str, details: Json) {
        let free = Vec::from_iter(prefixes.iter().copied().filter(|it| !list.has(*it)));
        self.announce("unbanned", &free, what, details);
    }

    fn announce(&self, kind: &str, prefixes: &[Prefix], what: &str, mut details: Json) {
        let who = match prefixes {
            [] => return,
            [only] => name_of(*only),
            all => counted(all.len() as u64, "source"),
        };
        let named =
            prefixes.iter().take(MOST_ADDRESSES_IN_AN_EVENT).map(|it| net_of(*it).to_string());
        (details["addresses"], details["count"]) = (named.collect(), prefixes.len().into());
        let message = format!("{who}: {what}");
        info!("{message}");
        self.events.announce(Event::new(kind, message, details));
    }
}

fn name_of(prefix: Prefix) -> String {
    placed(net_of(prefix), NetworkName::of(prefix.network()))
}
