//! What pools, keys and flows do alike in the tree of fair shares, as members and as parents.

use core::hint::black_box;

use super::job::{Job, Place};
use crate::{
    abi::{
        compiled_policy::{CompiledAction, Membership},
        counters::Verdict,
        flows::{Tag, WAYS},
        state::{Node, Share},
        time::Ticks,
    },
    limiter::{fair::Pressure, node_table},
    machine::Machine,
};

impl Job {
    /// Holds a member against the terms of the parent that was asked last, and gives what the
    /// packet would cost it. From here on, the pressure is that on the member.
    #[inline(always)]
    pub(super) fn join(&mut self, node: &Node, membership: &Membership) -> Option<Ticks> {
        let notes = &self.notes;
        if !self.has(Self::SHARING) {
            return Some(if self.has(Self::TRACKING) { notes.pressure.price[0] } else { 0 });
        }
        let level = node.empty_at.get().saturating_sub(self.now);
        let (price, limit) = notes.terms.for_member(&notes.pressure, membership);
        if level > limit + self.overdraft(price[1]) {
            self.verdict = self.blame();
            return None;
        }
        let notes = &mut self.notes;
        // As in fq_codel, a member is light while all that it has waiting fits in one frame.
        let is_light = level == 0 || level + price[0] <= price[1];
        notes.wait = if is_light { notes.firm_wait } else { notes.wait.max(level) };
        notes.pressure = Pressure::default();
        notes.pressure.add(level, limit + 1, price);
        self.flags = self.flags & !Self::LIGHT | if is_light { Self::LIGHT } else { 0 };
        Some(price[0])
    }

    /// Makes a parent's terms, if it has to share. The pressure on it has been noted.
    #[inline(always)]
    pub(super) fn offer(&mut self, share: &Share, is_queue: bool, may_steer: bool) {
        self.flags &= !(Self::SHARING | Self::TRACKING | Self::LIGHT);
        if share.is_congested(self.now) {
            self.flags |= Self::CONGESTED;
        }
        if !share.is_contended(self.now) {
            // All that holds the parent back holds its only member back, too.
            self.flags |= if is_queue { Self::TRACKING } else { 0 };
        } else if is_queue || self.has(Self::CONGESTED) {
            if may_steer {
                share.steer(&self.notes.pressure, self.notes.class, is_queue, self.now);
            }
            // Read afresh, so that the optimiser keeps no copy on the stack.
            self.notes.terms =
                share.terms(black_box(&self.notes.pressure), self.notes.class, is_queue);
            self.flags |= Self::SHARING;
        } else {
            self.notes.pressure = Pressure::default();
        }
    }

    /// Adds the rule's own bucket to the pressure on its key.
    #[inline(always)]
    pub(super) fn add_own_bucket(&mut self) {
        let notes = &mut self.notes;
        if notes.bucket.exists() && notes.pressure.merge(&notes.own) {
            notes.culprit = 0;
        }
    }

    #[inline(always)]
    fn blame(&self) -> Verdict {
        match self.notes.culprit {
            0 => Verdict::Overflow,
            _ if self.notes.culprits_verdict == Verdict::Pool as u32 => Verdict::Pool,
            _ => Verdict::Shed,
        }
    }

    /// The node of the packet's key: that of its rule or subscriber, or one in the table.
    #[inline(always)]
    pub(super) fn key_node<'a>(&mut self, machine: &'a impl Machine) -> Option<&'a Node> {
        if self.action.has(CompiledAction::PER_FLOW) {
            let (node, place) = self.enter(machine, Tag(self.notes.tag))?;
            self.notes.key_node = place;
            return Some(node);
        }
        self.notes.key_node = Place::IN_STATE;
        Some(&machine.rule_state(self.slot)?.node)
    }

    #[inline(always)]
    pub(super) fn enter<'a>(
        &self,
        machine: &'a impl Machine,
        tag: Tag,
    ) -> Option<(&'a Node, Place)> {
        let mut index = tag.set_among(self.node_sets);
        let set = machine.nodes(index)?;
        if set.find(tag).is_none() {
            let second = node_table::second_choice(index, tag);
            if set.is_full(self.now) || machine.nodes(second)?.find(tag).is_some() {
                index = second;
            }
        }
        let set = machine.nodes(index)?;
        let way = set.enter(tag, self.now) % WAYS;
        Some((&set.0[way], Place::in_table(index, way)))
    }

    #[inline(always)]
    pub(super) fn node_at<'a>(&self, machine: &'a impl Machine, place: Place) -> Option<&'a Node> {
        match place.kind {
            Place::TABLE => Some(&machine.nodes(place.index)?.0[usize::from(place.way) % WAYS]),
            Place::STATE => Some(&machine.rule_state(self.slot)?.node),
            _ => None,
        }
    }
}
