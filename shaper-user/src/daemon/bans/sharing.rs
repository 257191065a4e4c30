//! The automatic bans that go to the other nodes of a fleet, and those that come from them.

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde_json::json;
use shaper_common::abi::{
    ban::Prefix,
    time::{TICKS_PER_SECOND, Ticks},
};
use shaper_engine::report::bans::SavedBan;
use shaper_policy::Policy;

use super::{Bans, table::is_unshared};
use crate::daemon::mutex::lock;

/// Deadlines that are closer than this belong to one ban, which has come twice.
const SAME_DEADLINE: Ticks = 2 * TICKS_PER_SECOND;

impl Bans {
    pub fn unshared(&self, most: usize) -> Vec<(Prefix, SavedBan)> {
        let list = lock(&self.list);
        let bans = list.automatic.unshared.iter().flat_map(|prefix| {
            let own = list.automatic.get(*prefix).iter().filter(|it| is_unshared(it));
            own.map(|ban| (*prefix, ban.clone()))
        });
        bans.take(most).collect()
    }

    /// A source that has been banned anew meanwhile stays unshared.
    pub fn note_shared(&self, shared: &[(Prefix, SavedBan)]) {
        let table = &mut lock(&self.list).automatic;
        for (prefix, sent) in shared {
            let mut bans = table.get(*prefix).to_vec();
            for ban in &mut bans {
                ban.is_shared |= ban.has_owner_of(sent) && ban.until == sent.until;
            }
            table.note(*prefix, bans);
        }
    }

    /// Puts the bans of another node in force, except those that have been lifted since it made them.
    pub fn take_shared(
        &self,
        node: &str,
        mut bans: Vec<(Prefix, SavedBan)>,
        policy: &Policy,
    ) -> Result<()> {
        let Some(oldest) = bans.iter().map(|it| it.1.since).min() else { return Ok(()) };
        let (mut list, mut taken) = (self.catch_up(policy)?, Vec::new());
        let is_unbanned = list.unbans.forestalling(oldest, Timestamp::now());
        bans.retain(|(prefix, ban)| !is_unbanned(*prefix, ban));
        let added = bans.into_iter().try_for_each(|(prefix, ban)| {
            let stays =
                |it: &SavedBan| it.has_owner_of(&ban) && it.until + SAME_DEADLINE > ban.until;
            if list.automatic.get(prefix).iter().any(stays) {
                return Ok(());
            }
            list.automatic.add(prefix, ban).map(|()| taken.push(prefix))
        });
        self.count(&list);
        drop(list);
        self.announce(
            "banned",
            &taken,
            &format!("banned by node {node}"),
            json!({"shared_by": node}),
        );
        added.with_context(|| format!("only some of the bans of {node} are in force"))?;
        // The broker forgets them next. The status tells of a failure.
        self.save().ok();
        Ok(())
    }
}
