//! All that the daemon knows of bans: a table for each origin, and the latest unbans.

use std::sync::Arc;

use anyhow::Result;
use shaper_common::abi::ban::{Origin, Prefix};
use shaper_datapath::bpf::ban_tables::BanTables;
use shaper_engine::report::bans::{SavedBan, automatic};
use shaper_policy::{Policy, model::calendar::Moment};

use super::{table::Table, unbans::Unbans};
use crate::state::{
    ban_store::{Contents, Entry},
    unban_log::Unban,
};

pub struct BanList {
    kernel: Arc<BanTables>,
    pub manual: Table,
    pub automatic: Table,
    pub unbans: Unbans,
    /// The number of this daemon's first unban.
    first_own_unban: u64,
}

impl BanList {
    pub fn restore(
        kernel: Arc<BanTables>,
        Contents { entries, next_unban }: Contents,
        unbans: Vec<Unban>,
        now: Moment,
    ) -> Result<Self> {
        let unbans = Unbans::new(unbans, next_unban);
        let is_lifted = unbans.lifting(next_unban);
        let mut saved = [Vec::new(), Vec::new()];
        let mut unsaved = Vec::new();
        for (prefix, mut bans) in entries {
            if bans.extract_if(.., |ban| is_lifted(prefix, ban)).count() > 0 {
                unsaved.push(prefix);
            }
            let automatic = bans.extract_if(.., |ban| ban.owner.origin() == Origin::Automatic);
            let automatic = Vec::from_iter(automatic);
            for (saved, bans) in saved.iter_mut().zip([bans, automatic]) {
                saved.extend((!bans.is_empty()).then_some((prefix, bans)));
            }
        }
        let [manual, automatic] = saved;
        let mut manual = Table::restore(Origin::Manual, kernel.clone(), manual, now)?;
        let automatic = Table::restore(Origin::Automatic, kernel.clone(), automatic, now)?;
        manual.unsaved.extend(unsaved);
        Ok(Self { kernel, manual, automatic, first_own_unban: unbans.next_number, unbans })
    }

    /// Adds what was saved and could not be read at the start, less what has been lifted since.
    pub fn merge(&mut self, Contents { entries, next_unban }: Contents, now: Moment) {
        // What the kernel had at the start is newer than the first kind, and older than the second.
        let was_lifted = self.unbans.lifting_among(next_unban..self.first_own_unban);
        let is_lifted = self.unbans.lifting(self.first_own_unban);
        self.unbans.next_number = self.unbans.next_number.max(next_unban);
        for (prefix, mut bans) in entries {
            bans.retain(|ban| ban.until > now.ticks && !was_lifted(prefix, ban));
            let (automatic, manual) =
                bans.into_iter().partition(|ban| ban.owner.origin() == Origin::Automatic);
            for (table, bans) in self.tables_mut().into_iter().zip([manual, automatic]) {
                table.merge(prefix, bans, |ban| is_lifted(prefix, ban), now);
            }
        }
    }

    /// By origin.
    pub fn tables(&self) -> [&Table; 2] {
        [&self.manual, &self.automatic]
    }

    pub fn tables_mut(&mut self) -> [&mut Table; 2] {
        [&mut self.manual, &mut self.automatic]
    }

    /// The prefixes that have changed in either table, each with its bans in both.
    pub fn take_unsaved(&mut self) -> Vec<Entry> {
        let [mut unsaved, more] = self.tables_mut().map(|it| std::mem::take(&mut it.unsaved));
        unsaved.extend(more);
        let bans = |prefix| [self.manual.get(prefix), self.automatic.get(prefix)].concat();
        unsaved.into_iter().map(|prefix| (prefix, bans(prefix))).collect()
    }

    /// Takes back what could not be saved.
    pub fn keep_unsaved(&mut self, entries: Vec<Entry>) {
        self.manual.unsaved.extend(entries.into_iter().map(|it| it.0));
    }

    /// Gives the bans that the kernel has made since the last call, each with the name of its rule.
    pub fn adopt_new(&mut self, policy: &Policy, now: Moment) -> Result<Vec<(Arc<str>, Prefix)>> {
        let new = self.kernel.take_new()?;
        if new.is_empty() {
            return Ok(Vec::new());
        }
        let describe = automatic(policy, now);
        let adopted = new.into_iter().filter_map(|(prefix, reading)| {
            let ban = describe(reading);
            let rule = ban.text.clone();
            self.automatic.adopt(prefix, ban).then_some((rule, prefix))
        });
        Ok(adopted.collect())
    }

    /// Carries it out in all networks, remembers it, and gives the prefixes that have lost a ban.
    pub fn lift(&mut self, unban: Unban) -> Vec<Prefix> {
        self.unbans.push(unban);
        let lifted = self.lifted_by(unban);
        for table in self.tables_mut() {
            for prefix in &lifted {
                table.remove(*prefix, |ban| unban.lifts(ban));
            }
        }
        lifted
    }

    /// The prefixes that would lose a ban.
    pub fn lifted_by(&self, unban: Unban) -> Vec<Prefix> {
        let of = |table: &Table| {
            let mut meant: Vec<_> = match unban.prefix {
                Some(prefix) => table.namesakes(prefix).collect(),
                None => table.prefixes().collect(),
            };
            meant.retain(|it| table.get(*it).iter().any(|ban| unban.lifts(ban)));
            meant
        };
        self.tables().map(of).concat()
    }

    /// Whether anybody has banned exactly this prefix, in any network.
    pub fn has(&self, prefix: Prefix) -> bool {
        self.tables().iter().any(|table| table.namesakes(prefix).next().is_some())
    }

    /// The bans that cover a prefix or lie inside it, with their present counts.
    pub fn overlapping(&self, prefix: Prefix) -> impl Iterator<Item = (Prefix, SavedBan)> {
        self.tables().into_iter().flat_map(move |table| {
            let inside = table.within(prefix).filter(move |it| it.len > prefix.len);
            table.covering(prefix).chain(inside).flat_map(|it| table.read(it))
        })
    }
}
