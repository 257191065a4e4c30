//! Counts of packets and bytes. An atomic add costs as much as the rest of a drop, and many times
//! that when CPUs contend for it, so each kind here is as cheap as its sharing allows.

use bytemuck::Zeroable;

use super::word::Word;

/// Never goes back, whoever reads it.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct Tally {
    pub packets: Word,
    pub bytes: Word,
}

impl Tally {
    pub fn add(&self, packets: u64, bytes: u64) {
        self.packets.add(packets);
        self.bytes.add(bytes);
    }

    pub fn add_unshared(&self, packets: u64, bytes: u64) {
        self.packets.add_unshared(packets);
        self.bytes.add_unshared(bytes);
    }
}

/// Takes one atomic add for both counts: they lie side by side in `low`, and whoever fills one up
/// carries it into `high`. A reading at that moment is short by the carry.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct PackedTally {
    low: Word,
    high: Word,
}

impl PackedTally {
    const PACKETS_SHIFT: u32 = 38;
    /// Each count is full at this power of two, which leaves it two bits to spare.
    const FULL: [u32; 2] = [24, 36];
    const CARRIES: u64 = 1 << (Self::PACKETS_SHIFT + Self::FULL[0]) | 1 << Self::FULL[1];

    /// Neither count may be that of a full tally.
    pub fn add(&self, packets: u64, bytes: u64) {
        let amount = packets << Self::PACKETS_SHIFT | bytes;
        let before = self.low.fetch_add(amount);
        let carries = !before & before.wrapping_add(amount) & Self::CARRIES;
        if carries != 0 {
            self.low.add(carries.wrapping_neg());
            self.high.add(carries >> Self::FULL[1]);
        }
    }

    /// Adds counts of any size.
    pub fn add_many(&self, [packets, bytes]: [u64; 2]) {
        let shift = Self::PACKETS_SHIFT - Self::FULL[1] + Self::FULL[0];
        self.high.add((packets >> Self::FULL[0]) << shift | bytes >> Self::FULL[1]);
        self.add(packets % (1 << Self::FULL[0]), bytes % (1 << Self::FULL[1]));
    }

    /// The packets and bytes that have not been carried.
    pub fn lately(&self) -> [u64; 2] {
        split(self.low.get(), Self::PACKETS_SHIFT)
    }

    /// Packets and bytes.
    pub fn get(&self) -> [u64; 2] {
        let (carried, low) = (
            split(self.high.get(), Self::PACKETS_SHIFT - Self::FULL[1] + Self::FULL[0]),
            self.lately(),
        );
        [0, 1].map(|index| (carried[index] << Self::FULL[index]) + low[index])
    }

    pub fn clear(&self) {
        self.low.set(0);
        self.high.set(0);
    }
}

fn split(word: u64, shift: u32) -> [u64; 2] {
    [word >> shift, word & ((1 << shift) - 1)]
}

/// Drops in a row, of one flow on one CPU, that the flow's bucket has yet to hear of. They spare CPUs
/// under one flood from writing to one cache line.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct Streak {
    pub tag: Word,
    pub dropped: Tally,
}

impl Streak {
    /// Short enough for a [`PackedTally`] to take at once.
    const LONGEST_IN_BYTES: u64 = 1 << 24;

    /// Counts a drop in `tally`, now or later. `tally_of` finds that of the streak's earlier flow.
    pub fn add<'a>(
        &self,
        (tag, tally): (u64, &PackedTally),
        [packets, bytes]: [u64; 2],
        tally_of: impl FnOnce(u64) -> Option<&'a PackedTally>,
    ) {
        let run = &self.dropped;
        if self.tag.get() == tag && run.bytes.get() < Self::LONGEST_IN_BYTES {
            return run.add_unshared(packets, bytes);
        }
        if run.bytes.get() != 0 {
            tally_of(self.tag.get()).inspect(|tally| tally.add(run.packets.get(), run.bytes.get()));
            run.packets.set(0);
            run.bytes.set(0);
        }
        self.tag.set(tag);
        tally.add(packets, bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packed_tally_is_exact_through_its_carries() {
        for (packets, bytes) in [(1, 999_999), (65_535, 3), (1 << 20, 1 << 32)] {
            let tally = PackedTally::default();
            for times in 1..200_000 {
                tally.add(packets, bytes);
                assert_eq!(tally.get(), [packets * times, bytes * times]);
            }
        }
    }
}
