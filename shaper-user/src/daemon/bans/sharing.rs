//! The automatic bans that go to the other nodes of a fleet, and those that come from them.

use anyhow::{Context, Result};
use serde_json::json;
use shaper_common::abi::{
    ban::{Origin, Prefix},
    time::{TICKS_PER_SECOND, Ticks},
};
use shaper_engine::report::bans::SavedBan;
use shaper_policy::Policy;

use super::Bans;
use crate::daemon::mutex::lock;

/// Deadlines that are closer than this belong to one ban, which has come twice or from two nodes.
const SAME_DEADLINE: Ticks = 2 * TICKS_PER_SECOND;

impl Bans {
    pub fn unshared(&self, most: usize) -> Vec<(Prefix, SavedBan)> {
        let list = lock(&self.list);
        list.unshared.iter().take(most).map(|prefix| (*prefix, list.bans[prefix].clone())).collect()
    }

    /// A source that has been banned anew meanwhile stays unshared.
    pub fn note_shared(&self, shared: &[(Prefix, SavedBan)]) {
        let mut list = lock(&self.list);
        for (prefix, ban) in shared {
            if let Some(held) = list.bans.get_mut(prefix).filter(|it| it.until == ban.until) {
                held.is_shared = true;
                list.unshared.remove(prefix);
                list.unsaved.insert(*prefix);
            }
        }
    }

    /// Puts the bans of another node in force, but cuts no ban short and replaces none by hand.
    pub fn take_shared(
        &self,
        node: &str,
        bans: Vec<(Prefix, SavedBan)>,
        policy: &Policy,
    ) -> Result<()> {
        let (mut list, mut taken) = (self.catch_up(policy)?, Vec::new());
        let added = bans.into_iter().try_for_each(|(prefix, ban)| {
            let stays =
                |it: &SavedBan| it.origin == Origin::Manual || it.until + SAME_DEADLINE > ban.until;
            if list.bans.get(&prefix).is_some_and(stays) {
                return Ok(());
            }
            list.add(prefix, ban).map(|()| taken.push(prefix))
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
