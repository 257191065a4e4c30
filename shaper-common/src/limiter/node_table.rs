//! The nodes of keys and flows that share a parent fairly.
//!
//! A new member takes the node of its set that has been idle longest, or will be idle soonest. So a
//! flood of new members makes neither a heavy one be forgotten, nor one that sends often.
//! Each member has two sets, since five busy ones in one would forever take each other's nodes.

use crate::abi::{
    flows::{Tag, WAYS},
    state::{NODE_SETS_PER_PAGE, Node, NodeSet},
    time::Ticks,
};

/// Another set of the same page.
pub fn second_choice(first: u32, tag: Tag) -> u32 {
    first ^ (((tag.0 >> 8) as u32 % NODE_SETS_PER_PAGE) | 1)
}

impl Node {
    fn needed_until(&self) -> Ticks {
        self.empty_at.get().max(self.last_departure.get()).max(self.share.congested_until.get())
    }
}

impl NodeSet {
    pub fn find(&self, tag: Tag) -> Option<usize> {
        (0..WAYS).map(|attempt| tag.way(attempt)).find(|way| self.0[*way].tag.get() == tag.0)
    }

    pub fn is_full(&self, now: Ticks) -> bool {
        let [a, b, c, d] = &self.0;
        a.needed_until().min(b.needed_until()).min(c.needed_until()).min(d.needed_until()) > now
    }

    /// Gives the way of the member's node. Two new members that race for one share it for a packet.
    pub fn enter(&self, tag: Tag) -> usize {
        if let Some(way) = self.find(tag) {
            return way;
        }
        let (mut way, mut soonest) = (0, Ticks::MAX);
        for attempt in 0..WAYS {
            let until = self.0[tag.way(attempt)].needed_until();
            if until < soonest {
                (way, soonest) = (tag.way(attempt), until);
            }
        }
        let node = &self.0[way % WAYS];
        let holder = node.tag.get();
        if holder != tag.0 && node.tag.replace(holder, tag.0) {
            for word in [
                &node.empty_at,
                &node.last_departure,
                &node.codel,
                &node.share.stretch,
                &node.share.contended,
                &node.share.congested_until,
            ] {
                word.set(0);
            }
        }
        way
    }
}
