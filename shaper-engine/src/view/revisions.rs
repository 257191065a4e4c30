//! Prepares buckets for a change of their limits. Each adopts the new ones with its next packet.

use foldhash::HashMap;
use shaper_common::{
    abi::{
        bucket::{Bucket, Limits, Revision},
        compiled_policy::CompiledAction,
        key::Field,
        side::Side,
        state::Ownership,
        time::Ticks,
    },
    classify::Matched,
};

use super::whole::View;

/// Limits that end now, and since when they have been in force.
type Outgoing = (Revision, Ticks);

impl View {
    /// Records when each new limit came into force, so that a bucket knows since when it has been
    /// leaking at the new rate.
    pub fn note_revisions(&self, now: Ticks) {
        let (header, blocks) = (self.header(), self.compiled());
        let sides = self.compiled_entries().flat_map(|entry| Side::BOTH.map(|side| (entry, side)));
        let sides = sides.filter_map(|(entry, index)| Matched::new(&blocks, header, &entry, index));
        let mut keyed = HashMap::<_, Vec<_>>::default();
        for side in sides {
            let state = &self.memory.rules[side.slot];
            if let Some(outgoing) =
                revise(&state.ownership, &state.bucket, &side.action.limits, now)
                && side.action.has(CompiledAction::PER_FLOW)
            {
                let owner = side.entry.id & Field::OWNER.all_ones();
                keyed.entry(owner).or_default().push((side, outgoing));
            }
        }
        if !keyed.is_empty() {
            self.catch_up_flows(&keyed, now);
        }
        for (pool, side) in
            (0..self.policy.pools.len()).flat_map(|pool| Side::BOTH.map(|side| (pool, side)))
        {
            let state = self.pool_state(pool, side);
            revise(&state.ownership, &state.bucket, self.pool_limits(pool, side), now);
        }
    }

    /// Settles the keyed buckets under their old limits. `sides` is keyed by the bits of an owner's
    /// id that a label keeps.
    fn catch_up_flows(&self, sides: &HashMap<u64, Vec<(Matched, Outgoing)>>, now: Ticks) {
        let times = sides.values().flatten().map(|(_, (_, since))| *since);
        let earliest = times.min().unwrap_or(now);
        let slots = self.flow_slots();
        for (bucket, label) in slots.filter(|(bucket, _)| bucket.empty_at.get() > earliest) {
            let mut candidates = sides.get(&label.field(Field::OWNER)).into_iter().flatten();
            let is_its =
                |side: &Matched| side.tag(self.header(), &label.get()).0 == bucket.tag.get();
            if let Some((_, (revision, since))) = candidates.find(|(side, _)| is_its(side)) {
                bucket.catch_up(*revision, *since, now);
            }
        }
    }
}

/// Gives the limits that `limits` replace, if there were others.
fn revise(ownership: &Ownership, bucket: &Bucket, limits: &Limits, now: Ticks) -> Option<Outgoing> {
    let (revision, since) = (Revision(ownership.revision.get() as u32), ownership.revised_at.get());
    if revision == limits.revision {
        return None;
    }
    bucket.catch_up(revision, since, now);
    ownership.revised_at.set(now);
    ownership.revision.set(limits.revision.0.into());
    (revision != Revision::default()).then_some((revision, since))
}
