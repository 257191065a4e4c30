//! What pools, keys and flows do alike in the tree of fair shares, as members and as parents.

use core::hint::black_box;

use super::{
    bucket, clamp,
    job::{Job, Place, clear},
    queue,
};
use crate::{
    abi::{
        compiled_policy::{CompiledAction, MAX_DEPTH, Membership},
        connection::Pace,
        counters::Verdict,
        flows::{Tag, WAYS},
        state::{Cut, Node, RuleState, Share},
        time::Ticks,
    },
    features::Features,
    limiter::{
        bucket::advance,
        fair::{Pressure, SPARSE_AFTER, times},
        node_table,
    },
    machine::Machine,
    steps::Lookup,
};

/// Starts the packet's way down the tree, and shares how full the rule's own bucket is.
pub fn measure(machine: &impl Machine, job: &mut Job, action: &CompiledAction) -> Lookup {
    let (policy, now) = (machine.policy(job.generation), job.now);
    clear(&mut job.shares);
    job.depth = 0;
    if job.uses(Features::POOL) {
        job.find_path(job.stages(&policy)?);
    }
    const OWN: Features =
        Features::FAIR.or(Features::DELAY).or(Features::SIGNALS).or(Features::ADAPTS);
    if (job.uses(OWN) || job.is_paced(machine))
        && let Some(bucket) = bucket::of(machine, job)
    {
        let limits = job.limits(&policy, action)?;
        // Under two rates, a packet holds a queue for the longer of its two times.
        let cost =
            bucket.cost(&limits.rate, &job.packet).max(bucket.cost(&limits.ceiling, &job.packet));
        let mut price = [cost, limits.cost_of_a_frame()];
        if machine.features().has(Features::ADAPTS)
            && job.uses(Features::ADAPTS)
            && let cut = machine.rule_state(RuleState::slot_of_cut(job.slot))?.cut()
            && let Some(stretch) = Cut(cut.get()).stretch(now)
        {
            price = [times(cost, stretch), times(price[1], stretch)];
            job.pacing.way.flags = Pace::CUT.into();
            // A queue is charged the price, and a policer what its limits say.
            job.shares.surcharge =
                if job.uses(Features::DELAY) { 0 } else { price[0].saturating_sub(cost) };
        }
        let is_flooded = machine.features().has(Features::DEFENDED) && job.has(Job::BUCKET_FLOODED);
        let floor = if is_flooded { job.defence.floor } else { 0 };
        let own = &mut job.shares.own;
        own.add(bucket.empty_at.get(), now + floor, limits.rate.capacity - floor, price);
        if limits.ceiling.capacity != 0 {
            own.add(bucket.second.get(), now + floor, limits.ceiling.capacity - floor, price);
        }
    }
    Some(())
}

/// Charges the packet's key and its flow, and gives it its time to leave.
pub fn charge(machine: &impl Machine, job: &mut Job) -> Lookup {
    let shares = &job.shares;
    if shares.key_cost != 0 {
        advance(&job.node_at(machine, shares.key_node)?.empty_at, shares.key_cost, job.now);
    }
    if shares.flow_cost != 0 {
        advance(&job.node_at(machine, shares.flow_node)?.empty_at, shares.flow_cost, job.now);
    }
    if shares.sparse_key_cost != 0 && !job.observes() {
        advance(&job.pool_node(machine)?.last_departure, shares.sparse_key_cost, job.now);
    }
    if shares.sparse_flow_cost != 0 {
        let key = job.node_at(machine, shares.key_node)?;
        advance(&key.last_departure, shares.sparse_flow_cost, job.now);
    }
    if shares.inelastic_cost != 0 {
        advance(&job.node_at(machine, shares.key_node)?.codel, shares.inelastic_cost, job.now);
    }
    if machine.features().has(Features::ADAPTS) && shares.surcharge != 0 {
        advance(&bucket::of(machine, job)?.empty_at, shares.surcharge, job.now);
    }
    if machine.features().has(Features::CLAMPS) && job.uses(Features::FAIR) {
        clamp::flag_bucket(machine, job);
    }
    queue::schedule(machine, job);
    Some(())
}

impl Job {
    /// Holds a member against the terms of the parent that was asked last, and gives what the
    /// packet would cost it, or `None` if it is over its share. From here on, the pressure is that on
    /// the member.
    pub(super) fn join(
        &mut self,
        machine: &impl Machine,
        node: &Node,
        membership: &Membership,
    ) -> Option<Ticks> {
        if membership.unit_at_minimum != 0 {
            self.flags |= Self::GUARANTEED;
        }
        let shares = &self.shares;
        if !self.has(Self::SHARING) {
            return Some(if self.has(Self::TRACKING) { shares.pressure.price[0] } else { 0 });
        }
        if membership.unit_at_minimum == 0 && shares.terms.is_in_reserve(self.has(Self::COMMITTED))
        {
            return None;
        }
        let empty_at = node.empty_at.get();
        let level = empty_at.saturating_sub(self.now);
        let (price, limit) = shares.terms.for_member(&shares.pressure, membership);
        if level > limit + self.overdraft(price[1]) {
            return None;
        }
        self.note_crowding(machine, level);
        let shares = &mut self.shares;
        // As in fq_codel, a member is light while all that it has waiting fits in one frame.
        let is_light = level == 0 || level + price[0] <= price[1];
        shares.wait = if is_light { shares.firm_wait } else { shares.wait.max(level) };
        shares.pressure = Pressure::default();
        shares.pressure.add(empty_at, self.now, limit + 1, price);
        if self.is_paced(machine) {
            if membership.unit_at_minimum != 0 {
                self.pacing.way.forget_fill();
            }
            self.pacing.way.add(&self.shares.pressure);
        }
        self.flags = self.flags & !Self::LIGHT | if is_light { Self::LIGHT } else { 0 };
        Some(price[0])
    }

    /// Comes before [`Self::join`] for a key or a flow. If that is sparse, it gives what the packet
    /// would cost all sparse members of `parent`, or `None` if they are over their part.
    pub(super) fn join_sparse(&self, node: &Node, parent: &Node, window: Ticks) -> Option<Ticks> {
        let idle_since = node.empty_at.get();
        if !self.has(Self::SHARING) || self.now < idle_since + SPARSE_AFTER {
            return Some(0);
        }
        // Whatever becomes of this packet, its next one is not sparse.
        node.empty_at.replace(idle_since, self.now);
        let (cost, limit) = self.shares.terms.for_sparse(&self.shares.pressure, window);
        (parent.last_departure.get() <= self.now + limit).then_some(cost)
    }

    /// The node of the rule's own pool.
    pub(super) fn pool_node<'a>(&self, machine: &'a impl Machine) -> Lookup<&'a Node> {
        let last = self.depth.wrapping_sub(1) as usize % MAX_DEPTH;
        Some(&machine.pool_state(self.pool_charges[last].slot)?.node)
    }

    /// Makes a parent's terms, if it has to share. The pressure on it has been noted.
    pub(super) fn offer(
        &mut self,
        machine: &impl Machine,
        share: &Share,
        is_queue: bool,
        may_steer: bool,
    ) {
        self.flags &= !(Self::SHARING | Self::TRACKING | Self::LIGHT | Self::BESIDE_CLAMPED);
        if self.is_paced(machine) {
            self.pacing.way.add(&self.shares.pressure);
        }
        if share.is_congested(self.now) {
            self.flags |= Self::CONGESTED;
        }
        if !share.is_contended(self.now) {
            // All that holds the parent back holds its only member back, too.
            self.flags |= if is_queue { Self::TRACKING } else { 0 };
        } else if !is_queue && self.offer_beside_clamped(machine, share, may_steer) {
            self.flags |= Self::SHARING | Self::CONGESTED | Self::BESIDE_CLAMPED;
        } else if is_queue || self.has(Self::CONGESTED) {
            if may_steer {
                share.steer(&self.shares.pressure, self.shares.class.into(), is_queue, self.now);
            }
            // Read afresh, so that the optimiser keeps no copy on the stack.
            self.shares.terms =
                share.terms(black_box(&self.shares.pressure), self.shares.class.into(), is_queue);
            self.flags |= Self::SHARING;
        } else {
            self.shares.pressure = Pressure::default();
        }
    }

    /// Adds the rule's own bucket to the pressure on its key.
    pub(super) fn add_own_bucket(&mut self) {
        let shares = &mut self.shares;
        if self.bucket.exists() && shares.pressure.merge(&shares.own) {
            shares.culprit = 0;
        }
    }

    /// Why a member that is over its share is refused.
    pub(super) fn culprits_verdict(&self) -> Verdict {
        match self.shares.culprit {
            0 => Verdict::Overflow,
            _ if self.shares.culprits_verdict == Verdict::Pool as u32 => Verdict::Pool,
            _ => Verdict::Shed,
        }
    }

    /// The node of the packet's key. It lies in its rule's or subscriber's state, or in the table.
    pub(super) fn key_node<'a>(&mut self, machine: &'a impl Machine) -> Lookup<&'a Node> {
        if self.is_keyed() {
            let (node, place) = self.enter(machine, Tag(self.tag))?;
            self.shares.key_node = place;
            return Some(node);
        }
        self.shares.key_node = Place::IN_STATE;
        Some(&machine.rule_state(self.slot)?.node)
    }

    pub(super) fn enter<'a>(
        &self,
        machine: &'a impl Machine,
        tag: Tag,
    ) -> Lookup<(&'a Node, Place)> {
        let mut index = tag.set_among(self.node_sets);
        let set = machine.nodes(index)?;
        if set.find(tag).is_none() {
            let second = node_table::second_choice(index, tag);
            if set.is_full(self.now) || machine.nodes(second)?.find(tag).is_some() {
                index = second;
            }
        }
        let set = machine.nodes(index)?;
        let way = set.enter(tag) % WAYS;
        Some((&set.0[way], Place::in_table(index, way)))
    }

    pub(super) fn node_at<'a>(&self, machine: &'a impl Machine, place: Place) -> Option<&'a Node> {
        match place.kind {
            Place::TABLE => Some(&machine.nodes(place.index)?.0[usize::from(place.way) % WAYS]),
            Place::STATE => Some(&machine.rule_state(self.slot)?.node),
            _ => None,
        }
    }
}
