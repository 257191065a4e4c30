//! The bans of one origin, kept in step with its table in the kernel. That has one deadline for
//! each prefix, the latest of its owners'. Nothing here walks all bans unless it is asked for all.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::Result;
use foldhash::{HashMap, HashSet};
use shaper_common::abi::{
    ban::{Ban, Network, Origin, Prefix},
    time::Ticks,
};
use shaper_datapath::bpf::ban_tables::BanTables;
use shaper_engine::{
    memory::bans::{BanLookup, BanReading},
    report::bans::{Owner, SavedBan},
};
use shaper_policy::model::calendar::Moment;

use crate::state::ban_store::Entry;

pub struct Table {
    origin: Origin,
    kernel: Arc<BanTables>,
    /// Each prefix has at least one.
    bans: BTreeMap<Prefix, Vec<SavedBan>>,
    /// When the first ban of each prefix ends, unless never.
    ends: BTreeSet<(Ticks, Prefix)>,
    /// The prefixes that the kernel has had no room for.
    waiting: BTreeSet<Prefix>,
    /// How many prefixes have each length, by its place in the kernel's index.
    lengths: HashMap<(usize, u64), usize>,
    /// Those whose person's ban only stands for a deadline that the kernel had at the start.
    placeholders: HashSet<Prefix>,
    pub unsaved: HashSet<Prefix>,
    /// Those with a ban by a rule of this host, which the fleet may not have heard of.
    pub unshared: BTreeSet<Prefix>,
}

fn last_end(bans: &[SavedBan]) -> Option<Ticks> {
    bans.iter().map(|it| it.until).max()
}

fn first_end(bans: &[SavedBan]) -> Option<Ticks> {
    bans.iter().map(|it| it.until).min().filter(|end| *end != Ban::FOREVER)
}

pub fn is_unshared(ban: &SavedBan) -> bool {
    ban.owner == Owner::Rule && !ban.is_shared
}

impl Table {
    /// Joins what was saved with what the kernel has. Where both have a prefix, the kernel is newer.
    pub fn restore(
        origin: Origin,
        kernel: Arc<BanTables>,
        saved: Vec<Entry>,
        now: Moment,
    ) -> Result<Self> {
        let mut held = HashMap::from_iter(kernel.all(origin)?);
        let mut table = Self {
            origin,
            kernel,
            bans: BTreeMap::new(),
            ends: BTreeSet::new(),
            waiting: BTreeSet::new(),
            lengths: HashMap::default(),
            placeholders: HashSet::default(),
            unsaved: HashSet::default(),
            unshared: BTreeSet::new(),
        };
        let mut changed = HashSet::default();
        for (prefix, mut bans) in saved {
            let count = bans.len();
            bans.retain(|ban| ban.until > now.ticks);
            if bans.len() < count {
                changed.insert(prefix);
            }
            match held.remove(&prefix) {
                // A flood may have filled the table since the limits came into force. A start that
                // failed over this would lift them.
                None => table.set(prefix, bans),
                Some(reading)
                    if origin == Origin::Manual && last_end(&bans) != Some(reading.until) =>
                {
                    changed.insert(prefix);
                    table.note(prefix, changed_by_hand(bans, reading, now));
                }
                Some(_) => table.note(prefix, bans),
            }
        }
        // Automatic ones are adopted like any that the kernel makes later.
        for (prefix, reading) in held.into_iter().filter(|_| origin == Origin::Manual) {
            changed.insert(prefix);
            table.placeholders.insert(prefix);
            table.note(prefix, changed_by_hand(Vec::new(), reading, now));
        }
        Ok(Self { unsaved: changed, ..table })
    }

    /// Adds bans that were saved before the start. They replace what was only guessed from the
    /// kernel, and give way to what their owners have asked for since.
    pub fn merge(
        &mut self,
        prefix: Prefix,
        mut saved: Vec<SavedBan>,
        is_lifted: impl Fn(&SavedBan) -> bool,
        now: Moment,
    ) {
        // Its row may hold bans that have ended or been lifted.
        self.unsaved.insert(prefix);
        if saved.is_empty() {
            return;
        }
        let mut bans = self.get(prefix).to_vec();
        if self.placeholders.remove(&prefix)
            && let Some(place) = bans.iter().position(|it| it.owner == Owner::Person)
        {
            let SavedBan { until, dropped, .. } = bans.remove(place);
            let reading = BanReading { until, dropped, ..BanReading::default() };
            saved = changed_by_hand(saved, reading, now);
        }
        // The kernel's automatic bans were all adopted as a rule's, those of other nodes too.
        bans.retain(|ban| ban.owner != Owner::Rule || saved.iter().all(|it| it.until != ban.until));
        saved.retain(|ban| !is_lifted(ban) && !bans.iter().any(|it| it.has_owner_of(ban)));
        self.set(prefix, [saved, bans].concat());
    }

    pub fn mark_all_unsaved(&mut self) {
        self.unsaved.extend(self.bans.keys());
    }

    pub fn mark_timed_unsaved(&mut self) {
        self.unsaved.extend(self.ends.iter().map(|it| it.1));
    }

    /// How many prefixes are banned.
    pub fn count(&self) -> usize {
        self.bans.len() - self.waiting.len()
    }

    pub fn count_waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn get(&self, prefix: Prefix) -> &[SavedBan] {
        self.bans.get(&prefix).map_or(&[], Vec::as_slice)
    }

    pub fn prefixes(&self) -> impl Iterator<Item = Prefix> {
        self.bans.keys().copied()
    }

    /// The banned prefixes within `prefix`, in any network. Those that are as wide come first.
    pub fn within(&self, prefix: Prefix) -> impl Iterator<Item = Prefix> {
        let prefix = prefix.within(Network::ALL);
        let later = self.bans.range(prefix..).map(|it| *it.0);
        later.take_while(move |it| it.shortened(prefix.len).within(Network::ALL) == prefix)
    }

    /// `prefix` in each network in which it is banned.
    pub fn namesakes(&self, prefix: Prefix) -> impl Iterator<Item = Prefix> {
        self.within(prefix).take_while(move |it| it.len == prefix.len)
    }

    /// The banned prefixes that cover `prefix`, in any network. The narrowest come first.
    pub fn covering(&self, prefix: Prefix) -> impl Iterator<Item = Prefix> {
        let wider = (1..=prefix.len).rev().map(move |len| prefix.shortened(len));
        wider.filter(|it| self.lengths.contains_key(&it.place())).flat_map(|it| self.namesakes(it))
    }

    /// The bans that are in force on a prefix, with its present count.
    pub fn read(&self, prefix: Prefix) -> impl Iterator<Item = (Prefix, SavedBan)> {
        let dropped = self.kernel.get(self.origin, prefix).map(|it| it.dropped);
        let read =
            move |ban: &SavedBan| Some((prefix, SavedBan { dropped: dropped?, ..ban.clone() }));
        self.get(prefix).iter().filter_map(read)
    }

    /// All bans that are in force, with the counts that were last read.
    pub fn all(&self) -> impl Iterator<Item = (Prefix, SavedBan)> {
        let in_force = self.bans.iter().filter(|it| !self.waiting.contains(it.0));
        in_force.flat_map(|(prefix, bans)| bans.iter().map(|ban| (*prefix, ban.clone())))
    }

    /// Reads what each prefix has dropped, and notes those whose count has changed as unsaved.
    pub fn read_counts(&mut self) -> Result<()> {
        for (prefix, BanReading { dropped, .. }) in self.kernel.all(self.origin)? {
            let bans = self.bans.get_mut(&prefix).into_iter().flatten();
            for ban in bans.filter(|it| it.dropped != dropped) {
                ban.dropped = dropped;
                self.unsaved.insert(prefix);
            }
        }
        Ok(())
    }

    /// It takes the place of its owner's earlier ban. If the kernel refuses it, nothing changes.
    pub fn add(&mut self, prefix: Prefix, ban: SavedBan) -> Result<()> {
        let is_persons = ban.owner == Owner::Person;
        let bans = self.with(prefix, ban);
        self.write(prefix, &bans)?;
        if is_persons {
            self.placeholders.remove(&prefix);
        }
        self.note(prefix, bans);
        Ok(())
    }

    /// Takes over a ban that the kernel has made, and tells whether it is new.
    pub fn adopt(&mut self, prefix: Prefix, ban: SavedBan) -> bool {
        let is_known =
            |it: &SavedBan| it.until == ban.until || it.has_owner_of(&ban) && it.until > ban.until;
        let is_new = !self.get(prefix).iter().any(is_known);
        if is_new {
            self.set(prefix, self.with(prefix, ban));
        }
        is_new
    }

    /// Tells whether there was a ban to take away.
    pub fn remove(&mut self, prefix: Prefix, is_meant: impl Fn(&SavedBan) -> bool) -> bool {
        let bans = self.get(prefix);
        let kept = Vec::from_iter(bans.iter().filter(|it| !is_meant(it)).cloned());
        let has_changed = kept.len() < bans.len();
        if has_changed {
            self.set(prefix, kept);
        }
        has_changed
    }

    /// Takes away the bans that have ended, and gives their prefixes.
    pub fn expire(&mut self, now: Ticks) -> Vec<Prefix> {
        let ended = Vec::from_iter(self.ends.iter().take_while(|it| it.0 <= now).map(|it| it.1));
        for &prefix in &ended {
            // Another owner may hold it, and the kernel may have banned an offender anew.
            if self.kernel.get(self.origin, prefix).is_some_and(|it| it.until <= now) {
                self.kernel.remove(self.origin, prefix);
            }
            self.note(
                prefix,
                self.get(prefix).iter().filter(|it| it.until > now).cloned().collect(),
            );
        }
        ended
    }

    /// Gives the kernel as many of the waiting prefixes as it has room for by now.
    pub fn admit_waiting(&mut self) {
        while let Some(&prefix) = self.waiting.first()
            && self.write(prefix, &self.bans[&prefix].clone()).is_ok()
        {}
    }

    /// Changes only the list.
    pub fn note(&mut self, prefix: Prefix, bans: Vec<SavedBan>) {
        if let Some(end) = first_end(self.get(prefix)) {
            self.ends.remove(&(end, prefix));
        }
        self.ends.extend(first_end(&bans).map(|end| (end, prefix)));
        self.unsaved.insert(prefix);
        match bans.iter().any(is_unshared) {
            true => self.unshared.insert(prefix),
            false => self.unshared.remove(&prefix),
        };
        if bans.is_empty() {
            self.forget(prefix);
        } else if self.bans.insert(prefix, bans).is_none() {
            *self.lengths.entry(prefix.place()).or_default() += 1;
        }
    }

    /// The bans of a prefix, once `ban` has taken the place of its owner's.
    fn with(&self, prefix: Prefix, ban: SavedBan) -> Vec<SavedBan> {
        let others = self.get(prefix).iter().filter(|it| !it.has_owner_of(&ban));
        let mut bans = Vec::from_iter(others.cloned());
        // Most of a million prefixes have one owner.
        bans.reserve_exact(1);
        bans.push(ban);
        bans
    }

    fn set(&mut self, prefix: Prefix, bans: Vec<SavedBan>) {
        if self.write(prefix, &bans).is_err() {
            self.waiting.insert(prefix);
        }
        self.note(prefix, bans);
    }

    /// Changes only the kernel, where the prefix goes on with its count.
    fn write(&mut self, prefix: Prefix, bans: &[SavedBan]) -> Result<()> {
        match (last_end(bans), self.kernel.get(self.origin, prefix)) {
            (None, _) => self.kernel.remove(self.origin, prefix),
            (Some(until), Some(held)) if until == held.until => {}
            (Some(until), held) => {
                let dropped = held.map_or(bans[0].dropped, |it| it.dropped);
                let reading = BanReading { until, dropped, ..BanReading::default() };
                self.kernel.insert(self.origin, prefix, reading)?;
            }
        }
        self.waiting.remove(&prefix);
        Ok(())
    }

    /// Also stops packets from looking up a length that no manual ban has any more. The kernel may
    /// be adding an automatic one at this moment.
    fn forget(&mut self, prefix: Prefix) {
        if self.bans.remove(&prefix).is_none() {
            return;
        }
        self.waiting.remove(&prefix);
        let place @ (word, bit) = prefix.place();
        let left = self.lengths.entry(place).or_default();
        *left -= 1;
        if *left > 0 {
            return;
        }
        self.lengths.remove(&place);
        if self.origin == Origin::Manual {
            let index = self.kernel.index();
            let lengths = &index.lengths[self.origin as usize][word];
            lengths.set(lengths.get() & !bit);
            if self.bans.is_empty() {
                index.marks[self.origin as usize].set(0);
            }
        }
    }
}

/// The saved bans of a prefix, made to fit a deadline that the last daemon has had no time or no
/// room to save. Whose that was is lost, so it counts as the person's.
fn changed_by_hand(mut bans: Vec<SavedBan>, reading: BanReading, now: Moment) -> Vec<SavedBan> {
    let BanReading { until, dropped, .. } = reading;
    bans.iter_mut().for_each(|ban| ban.until = ban.until.min(until));
    if last_end(&bans) != Some(until) {
        match bans.iter_mut().find(|it| it.owner == Owner::Person) {
            Some(ban) => ban.until = until,
            None => bans.push(SavedBan {
                dropped,
                ..SavedBan::new(Owner::Person, "".into(), now.wall, until)
            }),
        }
    }
    bans
}

#[cfg(test)]
mod tests {
    use shaper_datapath::{Datapath, Options};
    use shaper_engine::clock::moment;

    use super::*;

    fn kernel() -> Arc<BanTables> {
        Datapath::open(None, None, 1024, Options::default()).unwrap().maps.bans
    }

    fn source(number: u32) -> Prefix {
        Prefix::new(1, [u64::from(number) << 32, 0], 32)
    }

    fn ban(owner: Owner, until: Ticks) -> SavedBan {
        SavedBan::new(owner.clone(), format!("{owner:?}").into(), moment().wall, until)
    }

    #[test]
    #[ignore = "needs root"]
    fn a_saved_ban_waits_for_room_and_can_be_lifted_meanwhile() {
        let (kernel, origin) = (kernel(), Origin::Automatic);
        let reading = BanReading { until: Ban::FOREVER, ..BanReading::default() };
        let room = origin.capacity();
        (0..room).for_each(|it| kernel.insert(origin, source(it), reading).unwrap());

        let saved = [room, room + 1].map(|it| (source(it), vec![ban(Owner::Rule, Ban::FOREVER)]));
        let mut table = Table::restore(origin, kernel.clone(), saved.into(), moment()).unwrap();
        table.admit_waiting();
        assert_eq!((table.count(), table.count_waiting(), table.all().count()), (0, 2, 0));
        assert!(table.remove(source(room), |_| true) && table.unsaved.contains(&source(room)));

        (0..2).for_each(|it| kernel.remove(origin, source(it)));
        table.admit_waiting();
        assert_eq!((table.count(), table.count_waiting()), (1, 0));
        let in_force = [room, room + 1].map(|it| kernel.get(origin, source(it)).is_some());
        assert_eq!(in_force, [false, true]);
    }

    #[test]
    #[ignore = "needs root"]
    fn the_kernel_has_the_latest_deadline_of_those_who_still_want_the_ban() {
        let (kernel, origin, prefix) = (kernel(), Origin::Automatic, source(1));
        let mut table = Table::restore(origin, kernel.clone(), Vec::new(), moment()).unwrap();
        let end = || kernel.get(origin, prefix).map(|it| it.until);
        let node = |name: &str| Owner::Node(name.into());
        table.add(prefix, ban(node("a"), 30)).unwrap();
        table.add(prefix, ban(node("b"), 10)).unwrap();
        assert!(
            table.adopt(prefix, ban(Owner::Rule, 20)) && !table.adopt(prefix, ban(Owner::Rule, 20))
        );
        assert_eq!((table.expire(9), end()), (vec![], Some(30)));
        assert_eq!((table.expire(10), table.get(prefix).len(), end()), (vec![prefix], 2, Some(30)));
        assert!(table.remove(prefix, |it| it.owner == node("a")));
        assert_eq!(end(), Some(20));
        assert_eq!((table.expire(20), table.count(), end()), (vec![prefix], 0, None));
    }
}
