//! Bans: state that people and the kernel add to, and that outlasts any policy.
//!
//! A change goes into the kernel first and onto the disk second, so a full disk cannot keep an
//! offender in. None of this involves the thread that changes the policy.

mod list;
pub mod own_addresses;
#[cfg(feature = "fleet")]
mod sharing;

use std::{
    path::Path,
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use foldhash::HashSet;
use serde_json::{Value as Json, json};
use shaper_common::abi::{
    ban::{Ban, Origin, Prefix},
    counters::HostCounter,
};
use shaper_datapath::Datapath;
use shaper_engine::{
    clock::moment,
    report::{
        bans::{BanChange, BanReport, BanStatus, Bans as Listing, SavedBan, net_of, prefix_of},
        events::Event,
        status::Stored,
    },
    text::{counted, grouped},
    view::View,
};
use shaper_policy::{
    Policy, refuse,
    syntax::{problems::Problems, quantity::Time, values::Net},
};
use tokio::sync::Notify;
use tracing::{error, info, warn};

use self::list::BanList;
use super::{events::Events, journal, mutex::lock, not_saved::NotSaved, unrestored::Unrestored};
use crate::state::ban_store::BanStore;

const PERIOD: Duration = Duration::from_millis(250);
const LONGEST_REASON: usize = 255;
const MOST_WARNINGS: usize = 20;
const MOST_ADDRESSES_IN_AN_EVENT: usize = 100;

/// What was saved, or nothing if that cannot be read.
pub struct SavedBans(BanStore, Vec<(Prefix, SavedBan)>);

impl SavedBans {
    pub fn load(data_dir: &Path, unrestored: &Unrestored) -> Result<Self> {
        let store = BanStore::new(data_dir)?;
        let bans = unrestored.track(Stored::Bans, store.load(moment())).unwrap_or_default();
        Ok(Self(store, bans))
    }
}

pub struct Bans {
    list: Mutex<BanList>,
    store: BanStore,
    /// Held from reading the list until that is on the disk.
    saving: Mutex<()>,
    status: Mutex<BanStatus>,
    events: Events,
    /// Notified when the kernel has banned a source.
    pub made: Notify,
}

impl Bans {
    pub(super) fn restore(
        SavedBans(store, saved): SavedBans,
        datapath: &Datapath,
        policy: &Policy,
        events: Events,
    ) -> Result<Self> {
        let tables = datapath.maps.bans.clone();
        let list = BanList::restore(tables, saved, moment())?;
        let status = BanStatus { not_restored: list.not_restored, ..BanStatus::default() };
        status.restore_warning().inspect(|warning| warn!("{warning}"));
        let bans = Self {
            list: list.into(),
            store,
            saving: Mutex::default(),
            status: status.into(),
            events,
            made: Notify::new(),
        };
        bans.catch_up(policy).map(drop)?;
        Ok(bans)
    }

    pub fn status(&self) -> BanStatus {
        lock(&self.status).clone()
    }

    pub fn add(
        &self,
        nets: &[Net],
        lasts: Option<Time>,
        reason: &str,
        keeps_longer: bool,
        policy: &Policy,
    ) -> Result<BanChange> {
        if reason.chars().count() > LONGEST_REASON {
            refuse!("a reason may have {LONGEST_REASON} characters at most");
        }
        let (mut prefixes, now) = (prefixes_of(nets)?, moment());
        let until = lasts.map_or(Ban::FOREVER, |time| now.ticks + time.ticks());
        let mut list = self.catch_up(policy)?;
        let ends_later = |prefix: &Prefix| list.bans.get(prefix).is_some_and(|it| it.until > until);
        prefixes.retain(|prefix| !(keeps_longer && ends_later(prefix)));
        let shortened = prefixes.iter().filter(|it| ends_later(it)).take(MOST_WARNINGS).map(|it| {
            format!("{} was banned for longer; --keep-longer leaves such a ban alone", net_of(*it))
        });
        let warnings = shortened.collect();
        let is_new =
            |it: &&Prefix| list.bans.get(it).is_none_or(|ban| ban.origin != Origin::Manual);
        let (new, held, room) = (
            prefixes.iter().filter(is_new).count(),
            list.count(Origin::Manual),
            Origin::Manual.capacity(),
        );
        if held + new > room as usize {
            let [new, held, room] = [new as u64, held as u64, room.into()].map(grouped);
            refuse!(
                "there is room for {room} bans, and {held} are in force; these {new} more do not fit, so none is made"
            );
        }
        let ban = SavedBan::manual(reason, now.wall, until);
        let added = prefixes.iter().try_for_each(|prefix| list.add(*prefix, ban.clone()));
        self.count(&list);
        drop(list);
        added.context("only some of the bans are in force")?;
        let how = lasts.map(|time| format!(" for {time}")).unwrap_or_default();
        let details = json!({"reason": reason, "seconds": lasts.map(|it| it.0.as_secs_f64())});
        self.announce("banned", &prefixes, &format!("banned by hand{how}"), details);
        Ok(self.conclude(prefixes.len(), warnings))
    }

    /// Lifts the bans on `nets`, or else all. With a `reason`, only those that have it.
    pub fn lift(
        &self,
        nets: Option<&[Net]>,
        reason: Option<&str>,
        policy: &Policy,
    ) -> Result<BanChange> {
        let named = nets.map(prefixes_of).transpose()?;
        let mut list = self.catch_up(policy)?;
        let mut lifted = named.clone().unwrap_or_else(|| list.bans.keys().copied().collect());
        lifted.retain(|prefix| {
            let is_meant = |ban: &SavedBan| reason.is_none_or(|reason| reason == &*ban.text);
            list.bans.get(prefix).is_some_and(is_meant) && list.remove(*prefix)
        });
        let still_banned = named.iter().flatten().filter_map(|prefix| {
            let [own, wider] = [*prefix, list.covering(*prefix).next()?.0].map(net_of);
            Some(match own == wider {
                true => format!("{own} is still banned, for another reason"),
                false => format!("{own} is still banned, as a part of {wider}"),
            })
        });
        let mut warnings = Vec::from_iter(still_banned.take(MOST_WARNINGS));
        if let Some(&[prefix]) = named.as_deref()
            && let inside @ 1.. = list.inside(prefix).count()
        {
            let (inside, net) = (counted(inside as u64, "ban"), net_of(prefix));
            warnings
                .push(format!("that leaves {inside} inside it, which `shaper bans {net}` lists"));
        }
        self.count(&list);
        drop(list);
        self.announce("unbanned", &lifted, "unbanned by hand", json!({"expired": false}));
        Ok(self.conclude(lifted.len(), warnings))
    }

    /// All bans, or those that overlap a prefix. Those that have dropped most come first.
    pub fn report(&self, around: Option<Net>, top: usize, policy: &Policy) -> Result<Listing> {
        let mut list = self.catch_up(policy)?;
        let bans = match around.map(prefix_of) {
            Some(prefix) => Vec::from_iter(list.covering(prefix).chain(list.inside(prefix))),
            None => {
                list.read_counts()?;
                list.bans.iter().map(|(prefix, ban)| (*prefix, ban.clone())).collect()
            }
        };
        drop(list);
        Ok(Listing::of(bans, top, moment()))
    }

    pub fn find(&self, prefix: Prefix, policy: &Policy) -> Result<Option<BanReport>> {
        let found = self.catch_up(policy)?.covering(prefix).next();
        Ok(found.map(|(prefix, ban)| BanReport::new(prefix, &ban, moment())))
    }

    /// Adopts the kernel's new bans and saves the list, for as long as the process lives.
    pub(super) fn keep_up(&self, view: impl Fn() -> Arc<View>) {
        let refused = || view().host_count(HostCounter::NoBanSlot);
        let mut before = refused();
        loop {
            thread::sleep(PERIOD);
            let caught_up = self.catch_up(&view().policy).map(|it| it.count(Origin::Automatic));
            let is_full = caught_up
                .inspect_err(|error| error!("{error:#}"))
                .is_ok_and(|count| count >= Origin::Automatic.capacity() as usize);
            let is_full = is_full | (std::mem::replace(&mut before, refused()) != before);
            if !std::mem::replace(&mut lock(&self.status).table_full, is_full) && is_full {
                warn!("{}", BanStatus::TABLE_FULL);
            }
            self.save().ok();
        }
    }

    /// Saves all, with what each has dropped.
    pub(super) fn save_all(&self, policy: &Policy) -> Result<()> {
        let mut list = self.catch_up(policy)?;
        list.read_counts()?;
        drop(list);
        self.save()
    }

    /// Gives the list, with the kernel's new bans and without those that have ended.
    fn catch_up(&self, policy: &Policy) -> Result<MutexGuard<'_, BanList>> {
        let (mut list, now) = (lock(&self.list), moment());
        let mut new = list.adopt_automatic(policy, now)?;
        new.sort_by_key(|prefix| &list.bans[prefix].text);
        for of_a_rule in new.chunk_by(|a, b| list.bans[a].text == list.bans[b].text) {
            let rule = &list.bans[&of_a_rule[0]].text;
            self.announce(
                "banned",
                of_a_rule,
                &format!("banned by rule `{rule}`"),
                json!({"rule": rule}),
            );
            self.made.notify_one();
        }
        self.announce(
            "unbanned",
            &list.expire(now.ticks),
            "unbanned, as the time is up",
            json!({"expired": true}),
        );
        self.count(&list);
        Ok(list)
    }

    fn count(&self, list: &BanList) {
        let mut status = lock(&self.status);
        [status.manual, status.automatic] = Origin::ALL.map(|origin| list.count(origin));
    }

    fn conclude(&self, count: usize, mut warnings: Vec<String>) -> BanChange {
        let unsaved = self.save().err();
        warnings.extend(
            unsaved
                .map(|error| format!("this is in force, but would not outlast a stop: {error:#}")),
        );
        BanChange { changed: count > 0, count, warnings }
    }

    fn save(&self) -> Result<()> {
        let (_saving, mut list) = (lock(&self.saving), lock(&self.list));
        let unsaved = std::mem::take(&mut list.unsaved);
        let mut changes =
            Vec::from_iter(unsaved.iter().map(|it| (*it, list.bans.get(it).cloned())));
        drop(list);
        if changes.is_empty() {
            return Ok(());
        }
        // The database is much faster in the order of its keys.
        changes.sort_unstable_by_key(|(prefix, _)| bytemuck::cast::<_, [u64; 3]>(*prefix));
        let saved = self.store.save(&changes, moment()).context(NotSaved::BANS);
        if saved.is_err() {
            lock(&self.list).unsaved.extend(unsaved);
        }
        let failure = saved.as_ref().err().map(|error| format!("{error:#}"));
        let last = std::mem::replace(&mut lock(&self.status).save_error, failure.clone());
        journal::save(&last, &failure, "the bans are saved again");
        saved
    }

    fn announce(&self, kind: &str, prefixes: &[Prefix], what: &str, mut details: Json) {
        let who = match prefixes {
            [] => return,
            [only] => net_of(*only).to_string(),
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

/// The prefixes of `nets` in the order given, without repeats.
fn prefixes_of(nets: &[Net]) -> Result<Vec<Prefix>, Problems> {
    if let Some(net) = nets.iter().find(|net| net.0.prefix_len() == 0) {
        refuse!("{net} is everybody: use a rule with `--action drop` for that");
    }
    let mut seen = HashSet::default();
    Ok(nets.iter().copied().map(prefix_of).filter(|prefix| seen.insert(*prefix)).collect())
}
