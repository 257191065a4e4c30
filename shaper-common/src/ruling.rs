//! What is to be done with a packet. The pipeline only says so: each hook applies it in one place.

use bytemuck::{Pod, Zeroable};

use crate::abi::{counters::Verdict, time::Ticks};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ruling {
    /// What the limits have said. Under a rule that only observes, the packet passes all the same.
    pub verdict: Verdict,
    pub disposition: Disposition,
    /// What a challenge acknowledges.
    pub challenge: u32,
    /// For a packet that passes.
    pub edits: Edits,
    /// To be left on the packet, so that the same rule does not charge it again at the next
    /// interface. Zero where interfaces are not stacked.
    pub charged_mark: u16,
    /// Its earliest departure time (EDT). Zero unless its rule delays.
    pub departure: Ticks,
}

/// No variant has a field, since the verifier refuses a program that copies unset bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposition {
    Pass,
    Drop,
    /// It is a SYN, and goes back the way that it came as a [challenge](crate::limiter::challenge).
    Challenge,
}

impl Ruling {
    pub const PASS: Self = Self {
        verdict: Verdict::Pass,
        disposition: Disposition::Pass,
        challenge: 0,
        edits: Edits::NONE,
        charged_mark: 0,
        departure: 0,
    };

    pub const BANNED: Self =
        Self { verdict: Verdict::Banned, disposition: Disposition::Drop, ..Self::PASS };

    /// For a packet that was meant for shaper itself.
    pub const TAKEN: Self = Self { disposition: Disposition::Drop, ..Self::PASS };

    pub fn passes(&self) -> bool {
        self.disposition == Disposition::Pass
    }
}

/// Changes to a packet's headers, as one number that a global function can take.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Edits(pub u32);

impl Edits {
    pub const NONE: Self = Self(0);
    const CONGESTION_MARK: u32 = 1 << 16;

    /// Sets "congestion experienced" in the ECN field.
    pub const fn with_congestion_mark(self) -> Self {
        Self(self.0 | Self::CONGESTION_MARK)
    }

    /// Lowers TCP's window field to this value. Zero leaves it alone.
    pub const fn with_window(self, window: u16) -> Self {
        Self(self.0 >> 16 << 16 | window as u32)
    }

    pub const fn marks_congestion(self) -> bool {
        self.0 & Self::CONGESTION_MARK != 0
    }

    pub const fn window(self) -> u16 {
        self.0 as u16
    }
}
