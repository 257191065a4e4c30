//! Reads the kernel's counters through changes of policy. Those of an account that leaves are cleared,
//! so their last reading is kept until the history has it.

use std::{path::PathBuf, sync::Arc};

use foldhash::{HashMap, HashSet};
use shaper_common::abi::id::Id;
use shaper_engine::{
    clock::now,
    history::{Label, Row, merged},
    view::View,
};
use shaper_policy::Policy;
use tracing::warn;

use super::accounts::{self, Account};
use crate::state::{
    departures::{Departure, Departures},
    history::Reading,
};

pub struct Meter {
    run_dir: PathBuf,
    /// The previous daemon's policy, for the names of accounts that this daemon's first policy
    /// lacks.
    last_policy: Option<Arc<Policy>>,
    has_predecessor: bool,
    pub in_force: Option<Arc<View>>,
    /// The ids of the policy in force.
    ids: Vec<Id>,
    departures: Departures,
    /// The file of departures is out of date.
    is_dirty: bool,
}

/// The rows of the view's policy, or only that of one id.
pub fn read_counters(view: &View, only: Option<u64>) -> Vec<Row> {
    let wanted = Account::all(view).filter(|it| only.is_none_or(|id| id == it.id.0));
    wanted.map(|it| it.read(view)).filter(|row| !row.totals.is_zero()).collect()
}

impl Meter {
    pub fn new(run_dir: PathBuf, departures: Departures, last_policy: Option<Arc<Policy>>) -> Self {
        Self {
            run_dir,
            has_predecessor: last_policy.is_some(),
            last_policy,
            in_force: None,
            ids: Vec::new(),
            departures,
            is_dirty: true,
        }
    }

    /// Counters that `next` has cleared must be known as such before they rise again.
    pub fn before_switch(&mut self, next: &View) {
        // The key of the hash is made with the maps, and goes with them.
        let maps = xxhash_rust::xxh3::xxh3_64(bytemuck::bytes_of(&next.header().secret));
        if self.departures.maps != maps {
            self.departures = Departures { maps, ..Departures::default() };
        }
        self.note_cleared(next);
        self.persist();
    }

    pub fn after_switch(&mut self, view: &Arc<View>) {
        let ids = Vec::from_iter(accounts::ids(&view.policy));
        let before = self.in_force.replace(view.clone());
        if before.is_none() {
            self.ids = Account::in_memory(view).map(|it| it.id).collect();
        }
        let gone = accounts::missing(&self.ids, &ids);
        self.ids = ids;
        self.forget_returned();
        if !gone.is_empty() {
            self.note_departures(before.as_deref(), view, &gone);
        }
        self.persist();
    }

    /// Leaves all that has been counted so far out of the history.
    pub fn start_from_here(&mut self) {
        let counters = self.in_force.iter().flat_map(|view| read_counters(view, None));
        (self.departures.inherited, self.is_dirty) = (merged(counters.collect()), true);
        self.persist();
    }

    /// Completes counters that were read under the view in force.
    pub fn reading(&mut self, mut current: Vec<Row>) -> Reading {
        if let Some(view) = self.in_force.clone() {
            self.note_cleared(&view);
        }
        let (Departures { maps, inherited, list }, mut cleared) = (&self.departures, Vec::new());
        for departure in list {
            match departure.slot {
                Some(_) => current.push(departure.last),
                None => cleared.push((departure.tag, departure.last)),
            }
        }
        let are_taken_over = self.has_predecessor;
        Reading { maps: *maps, are_taken_over, inherited: inherited.clone(), cleared, current }
    }

    pub fn labels_of_departed(&self, wanted: &HashSet<u64>) -> Vec<(u64, Label)> {
        let departed = self.departures.list.iter().filter(|it| wanted.contains(&it.last.id));
        departed.filter_map(|it| Some((it.last.id, it.label.clone()?))).collect()
    }

    /// Call this once `reading` has been saved in the history.
    pub fn forget(&mut self, reading: &Reading) {
        let tags = HashSet::from_iter(reading.cleared.iter().map(|(tag, _)| *tag));
        self.departures.list.retain(|it| !tags.contains(&it.tag));
        self.departures.list.shrink_to_fit();
        self.departures.inherited = Vec::new();
        self.is_dirty |= !tags.is_empty() || !reading.inherited.is_empty();
        self.persist();
    }

    fn note_cleared(&mut self, view: &View) {
        for departure in &mut self.departures.list {
            let Some(slot) = departure.slot else { continue };
            let account = Account { id: Id(departure.last.id), slot };
            if !account.has_its_slot(view)
                || !account.read(view).totals.follows(&departure.last.totals)
            {
                (departure.slot, self.is_dirty) = (None, true);
            }
        }
    }

    /// A change that is undone at once finds the counters as they were.
    fn forget_returned(&mut self) {
        let list = &mut self.departures.list;
        let waiting =
            HashSet::from_iter(list.iter().filter_map(|it| it.slot.and(Some(it.last.id))));
        if !waiting.is_empty() {
            let back = HashSet::from_iter(
                self.ids.iter().map(|id| id.0).filter(|id| waiting.contains(id)),
            );
            list.retain(|it| it.slot.is_none() || !back.contains(&it.last.id));
            self.is_dirty |= !back.is_empty();
        }
    }

    fn note_departures(&mut self, before: Option<&View>, view: &View, gone: &HashSet<u64>) {
        let list = &mut self.departures.list;
        // The last daemon may have noted them already.
        let noted = HashSet::from_iter(list.iter().filter_map(|it| it.slot.and(Some(it.last.id))));
        let is_new = |it: &Account| gone.contains(&it.id.0) && !noted.contains(&it.id.0);
        let accounts = match before {
            Some(before) => Vec::from_iter(Account::all(before).filter(is_new)),
            None => Vec::from_iter(Account::in_memory(view).filter(is_new)),
        };
        let readings = accounts.into_iter().map(|it| (it.slot, it.read(view)));
        let readings = Vec::from_iter(readings.filter(|(_, row)| !row.totals.is_zero()));
        if readings.is_empty() {
            return;
        }
        let policy = before.map(|it| it.policy.clone()).or_else(|| self.last_policy.take());
        let mut labels =
            HashMap::from_iter(policy.iter().flat_map(|it| accounts::labels(it, gone)));
        // The clock never repeats itself while the maps exist, and outruns this count.
        for (tag, (slot, last)) in (now()..).zip(readings) {
            list.push(Departure { tag, last, label: labels.remove(&last.id), slot: Some(slot) });
        }
        self.is_dirty = true;
    }

    fn persist(&mut self) {
        // Once the first policy is in force, the last one only takes up memory.
        self.last_policy.take_if(|_| self.in_force.is_some());
        if std::mem::take(&mut self.is_dirty)
            && let Err(error) = self.departures.save(&self.run_dir)
        {
            warn!("a crash now would lose the last minutes of what was removed: {error:#}");
        }
    }
}
