//! How large a policy needs its queues to be.

use rtnetlink::{
    packet_core::DefaultNla,
    packet_route::tc::{TcAttribute, TcOption},
};
use shaper_common::abi::{compiled_policy::CompiledAction, side::Side, time::TICKS_PER_NS};
use shaper_policy::{Policy, syntax::quantity::Unit};

/// What `fq` must allow so as to drop nothing that a bucket has admitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    packets: u32,
    packets_per_flow: u32,
    horizon_us: u32,
}

impl Size {
    pub fn of(policy: &Policy) -> Self {
        const SMALLEST_PACKET: u64 = 40;
        const FULL_FLOWS_PER_RULE: u64 = 1000;
        // At a few kilobytes each, this is as much memory as a queue should ever hold.
        const MOST_PACKETS: u64 = 1 << 20;
        let (mut all, mut most, mut longest) = (10_000u64, 100, 0);
        let entries = policy.has(CompiledAction::DELAY).then(|| policy.entries());
        for entry in entries.into_iter().flatten().filter(|entry| entry.config.delays()) {
            let pool = entry.config.extras.pool.as_ref().filter(|member| member.waits_in_line);
            let pool = pool.and_then(|member| policy.pools.get(policy.pool_index(&member.name)?));
            let own = entry.sides().flat_map(|side| entry.config.sizes(side)).map(|(size, _)| size);
            for size in own.chain(
                pool.iter().flat_map(|pool| Side::BOTH.map(|side| pool.size(side))).flatten(),
            ) {
                // Twice, since the flows in a bucket are paced by their shares, and may lag behind it.
                let packets = 2
                    * (1 + size.capacity
                        / if size.rate.unit == Unit::Bits { SMALLEST_PACKET } else { 1 });
                let flows =
                    if entry.config.scope.parts.is_empty() { 1 } else { FULL_FLOWS_PER_RULE };
                (all, most) =
                    (all.saturating_add(packets.saturating_mul(flows)), most.max(packets));
                longest = longest.max(size.limit(0).capacity);
            }
        }
        let horizon_us =
            (10_000_000 + 2 * longest / TICKS_PER_NS / 1000).min(u32::MAX.into()) as u32;
        Self {
            packets: all.min(MOST_PACKETS) as u32,
            packets_per_flow: most.min(MOST_PACKETS) as u32,
            horizon_us,
        }
    }

    /// A smaller queue would drop packets that are waiting.
    pub fn at_least(self, other: Self) -> Self {
        Self {
            packets: self.packets.max(other.packets),
            packets_per_flow: self.packets_per_flow.max(other.packets_per_flow),
            horizon_us: self.horizon_us.max(other.horizon_us),
        }
    }

    pub fn options(self) -> TcAttribute {
        let (limit, flow_limit, buckets_log, orphan_mask, horizon) = (1, 2, 8, 10, 14);
        let options = [
            (limit, self.packets),
            (flow_limit, self.packets_per_flow),
            (horizon, self.horizon_us),
            // Forwarded flows are otherwise folded into 1024, and share those flows' limits.
            (orphan_mask, (1 << 20) - 1),
            (buckets_log, 12),
        ];
        TcAttribute::Options(
            options
                .map(|(kind, value)| {
                    TcOption::Other(DefaultNla::new(kind, value.to_ne_bytes().into()))
                })
                .into(),
        )
    }
}
