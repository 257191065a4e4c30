//! All bans, kept in step with the kernel's tables. Those have what a packet needs, and this has the rest.

use std::sync::Arc;

use anyhow::Result;
use foldhash::{HashMap, HashSet};
use shaper_common::abi::{
    ban::{Ban, Origin, Prefix},
    time::Ticks,
};
use shaper_datapath::bpf::ban_tables::BanTables;
use shaper_engine::{
    memory::bans::{BanLookup, BanReading},
    report::bans::{SavedBan, automatic, net_of},
};
use shaper_policy::{Policy, model::calendar::Moment};

pub struct BanList {
    tables: Arc<BanTables>,
    pub bans: HashMap<Prefix, SavedBan>,
    pub unsaved: HashSet<Prefix>,
    /// Automatic ones of this host that the fleet may not have heard of.
    pub unshared: HashSet<Prefix>,
    /// Saved bans that the kernel had no room for.
    pub not_restored: usize,
    /// By origin.
    counts: [usize; 2],
    /// How many bans by hand have each length, by its place in the kernel's index.
    lengths: HashMap<(usize, u64), usize>,
    /// No ban ends before this.
    next_end: Ticks,
    /// The kernel's mark for automatic bans, when they were last read.
    mark: u64,
}

impl BanList {
    /// Joins what was saved with what the kernel has. Where both have a ban, the kernel's is newer.
    pub fn restore(
        tables: Arc<BanTables>,
        saved: Vec<(Prefix, SavedBan)>,
        now: Moment,
    ) -> Result<Self> {
        let mut list = Self {
            tables: tables.clone(),
            bans: HashMap::default(),
            unsaved: HashSet::default(),
            unshared: HashSet::default(),
            not_restored: 0,
            counts: [0; 2],
            lengths: HashMap::default(),
            next_end: Ban::FOREVER,
            mark: 0,
        };
        let mut by_hand = HashMap::from_iter(tables.all(Origin::Manual)?);
        for (prefix, ban) in saved {
            match by_hand.remove(&prefix) {
                Some(BanReading { until, .. }) => {
                    list.note(prefix, SavedBan { origin: Origin::Manual, until, ..ban })
                }
                None if ban.until <= now.ticks => _ = list.unsaved.insert(prefix),
                None if tables.get(ban.origin, prefix).is_some() => list.note(prefix, ban),
                // A flood may have filled the table since the limits came into force. A start that
                // failed over this would lift them.
                None => list.not_restored += usize::from(list.enforce(prefix, ban).is_err()),
            }
        }
        for (prefix, BanReading { until, dropped, .. }) in by_hand {
            list.note(prefix, SavedBan { dropped, ..SavedBan::manual("", now.wall, until) });
            list.unsaved.insert(prefix);
        }
        Ok(list)
    }

    pub fn count(&self, origin: Origin) -> usize {
        self.counts[origin as usize]
    }

    /// It takes the place of any ban on the same prefix, and goes on with that one's count.
    pub fn add(&mut self, prefix: Prefix, mut ban: SavedBan) -> Result<()> {
        let earlier = self.bans.get(&prefix).map(|it| (it.origin, it.since));
        if let Some((origin, since)) = earlier {
            (ban.since, ban.dropped) =
                (since, self.tables.get(origin, prefix).unwrap_or_default().dropped);
        }
        let is_manual = ban.origin == Origin::Manual;
        self.enforce(prefix, ban)?;
        if is_manual && let Some((Origin::Automatic, _)) = earlier {
            self.tables.remove(Origin::Automatic, prefix);
        }
        self.unsaved.insert(prefix);
        Ok(())
    }

    pub fn remove(&mut self, prefix: Prefix) -> bool {
        let Some(ban) = self.bans.remove(&prefix) else { return false };
        self.tables.remove(ban.origin, prefix);
        self.forget(prefix, ban.origin);
        self.unshared.remove(&prefix);
        self.unsaved.insert(prefix);
        true
    }

    /// Gives the bans that the kernel has made since the last call.
    pub fn adopt_automatic(&mut self, policy: &Policy, now: Moment) -> Result<Vec<Prefix>> {
        let (mark, mut new) =
            (self.tables.index().marks[Origin::Automatic as usize].get(), Vec::new());
        if mark == self.mark {
            return Ok(new);
        }
        let describe = automatic(policy, now);
        for (prefix, reading) in self.tables.all(Origin::Automatic)? {
            match self.bans.get(&prefix) {
                Some(known) if known.origin == Origin::Manual && known.until > now.ticks => {
                    self.tables.remove(Origin::Automatic, prefix);
                }
                Some(known) if known.until == reading.until => {}
                known => {
                    known
                        .filter(|it| it.origin == Origin::Manual)
                        .inspect(|_| self.tables.remove(Origin::Manual, prefix));
                    self.note(prefix, describe(reading));
                    self.unsaved.insert(prefix);
                    new.push(prefix);
                }
            }
        }
        self.mark = mark;
        Ok(new)
    }

    /// Takes away the bans that have ended, and gives them.
    pub fn expire(&mut self, now: Ticks) -> Vec<Prefix> {
        if now < self.next_end {
            return Vec::new();
        }
        // The kernel may have banned an offender anew.
        let is_over = |(prefix, ban): &(&Prefix, &SavedBan)| {
            ban.until <= now
                && self.tables.get(ban.origin, **prefix).is_none_or(|it| it.until <= now)
        };
        let ended = Vec::from_iter(self.bans.iter().filter(is_over).map(|it| *it.0));
        ended.iter().for_each(|prefix| _ = self.remove(*prefix));
        self.next_end = self.bans.values().map(|it| it.until).min().unwrap_or(Ban::FOREVER);
        ended
    }

    /// Reads what each has dropped, and notes those whose count has changed as unsaved.
    pub fn read_counts(&mut self) -> Result<()> {
        for origin in Origin::ALL {
            for (prefix, BanReading { dropped, .. }) in self.tables.all(origin)? {
                if let Some(ban) = self
                    .bans
                    .get_mut(&prefix)
                    .filter(|it| it.origin == origin && it.dropped != dropped)
                {
                    ban.dropped = dropped;
                    self.unsaved.insert(prefix);
                }
            }
        }
        Ok(())
    }

    /// The bans that cover a prefix, the narrowest first, with their present counts.
    pub fn covering(&self, prefix: Prefix) -> impl Iterator<Item = (Prefix, SavedBan)> {
        (1..=prefix.len).rev().filter_map(move |len| self.read(prefix.shortened(len)))
    }

    /// The bans inside a prefix. A single address can have none, so it skips the search.
    pub fn inside(&self, prefix: Prefix) -> impl Iterator<Item = (Prefix, SavedBan)> {
        let has_parts = prefix.len < net_of(prefix).0.max_prefix_len().into();
        let all = has_parts.then(|| self.bans.keys()).into_iter().flatten();
        let parts = all.filter(move |it| it.len > prefix.len && it.shortened(prefix.len) == prefix);
        parts.filter_map(|part| self.read(*part))
    }

    fn read(&self, prefix: Prefix) -> Option<(Prefix, SavedBan)> {
        let ban = self.bans.get(&prefix)?.clone();
        Some((prefix, SavedBan { dropped: self.tables.get(ban.origin, prefix)?.dropped, ..ban }))
    }

    fn enforce(&mut self, prefix: Prefix, ban: SavedBan) -> Result<()> {
        let reading =
            BanReading { until: ban.until, dropped: ban.dropped, ..BanReading::default() };
        self.tables.insert(ban.origin, prefix, reading)?;
        self.note(prefix, ban);
        Ok(())
    }

    fn note(&mut self, prefix: Prefix, ban: SavedBan) {
        self.counts[ban.origin as usize] += 1;
        if ban.origin == Origin::Manual {
            *self.lengths.entry(prefix.place()).or_default() += 1;
        }
        if ban.origin == Origin::Automatic && !ban.is_shared {
            self.unshared.insert(prefix);
        } else {
            self.unshared.remove(&prefix);
        }
        self.next_end = self.next_end.min(ban.until);
        self.bans.insert(prefix, ban).inspect(|earlier| self.forget(prefix, earlier.origin));
    }

    /// Updates the counts after a ban has gone, and stops packets from looking up a prefix length
    /// that no manual ban has any more.
    fn forget(&mut self, prefix: Prefix, origin: Origin) {
        self.counts[origin as usize] -= 1;
        if origin == Origin::Automatic {
            return;
        }
        let (index, (word, bit)) = (self.tables.index(), prefix.place());
        let left = self.lengths.entry((word, bit)).or_default();
        *left -= 1;
        if *left == 0 {
            let lengths = &index.lengths[origin as usize][word];
            lengths.set(lengths.get() & !bit);
        }
        if self.counts[origin as usize] == 0 {
            index.marks[origin as usize].set(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use shaper_datapath::Options;
    use shaper_engine::clock::moment;

    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn a_full_table_fails_no_start() {
        let datapath = shaper_datapath::Datapath::open(None, None, 1024, Options::default());
        let (tables, now) = (datapath.unwrap().maps.bans, moment());
        let source =
            |number: u32| Prefix { family: 1, len: 32, address: [u64::from(number) << 32, 0] };
        let (room, reading) = (
            Origin::Automatic.capacity(),
            BanReading { until: Ban::FOREVER, ..BanReading::default() },
        );
        (0..room).for_each(|it| tables.insert(Origin::Automatic, source(it), reading).unwrap());

        let ban = automatic(&Policy::default(), now)(reading);
        let by_hand = SavedBan { origin: Origin::Manual, ..ban.clone() };
        let saved = vec![(source(room), ban), (source(room + 1), by_hand)];
        let list = BanList::restore(tables.clone(), saved, now).unwrap();
        assert_eq!((list.not_restored, list.count(Origin::Manual)), (1, 1));
        assert!(tables.get(Origin::Manual, source(room + 1)).is_some());
    }
}
