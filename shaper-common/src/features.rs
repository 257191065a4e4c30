//! The optional parts of the pipeline.
//!
//! The loader gives a program its features as a constant, and the verifier removes the branches that
//! this rules out. So a feature that the policy does not use is neither verified nor run.

use core::ops::BitOr;

use crate::abi::compiled_policy::{Block, CompiledAction, Header};

/// From the lowest bit: flags of a [`CompiledAction`], the loader's own, and flags of a [`Header`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Features(pub u64);

impl Features {
    const HEADER_SHIFT: u32 = 32;
    /// Every program handles these flags of an action. Any other flag is a feature.
    const BASIC: u32 = CompiledAction::DROP
        | CompiledAction::PASS
        | CompiledAction::OBSERVE
        | CompiledAction::PER_FLOW
        | CompiledAction::PER_VNI
        | CompiledAction::PER_CGROUP
        | CompiledAction::SUBSCRIBER
        | CompiledAction::BATCHABLE
        | CompiledAction::NAMES_TRANSPORT;

    pub const STAGES: Self = Self::of_action(CompiledAction::STAGED);
    pub const QUOTA: Self = Self::of_action(CompiledAction::QUOTA);
    pub const POOL: Self = Self::of_action(CompiledAction::POOL);
    pub const FAIR: Self = Self::of_action(CompiledAction::FAIR);
    pub const DELAY: Self = Self::of_action(CompiledAction::DELAY);
    pub const ECN: Self = Self::of_action(CompiledAction::ECN);
    pub const EARLY_DROP: Self = Self::of_action(CompiledAction::EARLY_DROP);
    pub const DEFENDED: Self = Self::of_action(CompiledAction::DEFENDED);
    pub const BANS: Self = Self::of_action(CompiledAction::BANS);
    pub const CLAMPS: Self = Self::of_action(CompiledAction::CLAMPS);
    pub const FAIR_IF_CLAMPED: Self = Self::of_action(CompiledAction::FAIR_IF_CLAMPED);
    pub const CURBS_BURSTS: Self = Self::of_action(CompiledAction::CURBS_BURSTS);
    pub const MEASURED: Self = Self::of_action(CompiledAction::MEASURED);
    pub const ADAPTS: Self = Self::of_action(CompiledAction::ADAPTS);
    pub const BURSTS: Self = Self::of_action(CompiledAction::BURSTS);
    pub const SUSPENDED: Self = Self::of_action(CompiledAction::SUSPENDED);
    pub const CONNECTIONS: Self = Self::of_header(Header::CONNECTIONS);
    pub const METADATA: Self = Self::of_header(Header::METADATA);
    pub const TUNNELS: Self = Self::of_header(Header::TUNNELS);
    pub const MARKS: Self = Self::of_header(Header::MARKS);
    pub const CGROUPS_IN: Self = Self::of_header(Header::CGROUPS_IN);
    pub const CGROUPS_OUT: Self = Self::of_header(Header::CGROUPS_OUT);
    /// Every program has this one.
    pub const ALWAYS: Self = Self(1 << 29);
    /// The programs log a sample of their drops.
    pub const DIAGNOSTICS: Self = Self(1 << 30);
    pub const TEST_CLOCK: Self = Self(1 << 31);

    /// Senders are told of congestion before a bucket is full.
    pub const SIGNALS: Self = Self::ECN.or(Self::EARLY_DROP);
    /// An action has an [alternative](crate::stages::plan).
    pub const ALTERNATIVES: Self = Self::BURSTS.or(Self::SUSPENDED);
    /// The flows in a bucket may have to share it.
    pub const SHARED_FLOWS: Self = Self::FAIR.or(Self::FAIR_IF_CLAMPED).or(Self::DEFENDED);
    /// The features that go by how full a bucket is, and not only by whether it has room.
    pub const PRESSURE: Self = Self::POOL
        .or(Self::SHARED_FLOWS)
        .or(Self::DELAY)
        .or(Self::SIGNALS)
        .or(Self::CLAMPS)
        .or(Self::ADAPTS);
    /// All that a policy can ask for.
    pub const OF_POLICIES: Self =
        Self(!(Self::BASIC as u64 | Self::DIAGNOSTICS.0 | Self::TEST_CLOCK.0));

    /// The features that a compiled policy uses. Its actions lie right before its entries.
    pub fn of(header: &Header, block: impl Fn(u32) -> Block) -> Self {
        let blocks = (header.actions.first_block..header.entries.first_block).map(block);
        let actions = blocks.flat_map(bytemuck::cast::<_, [CompiledAction; 4]>);
        let of_actions = actions.fold(0, |flags, action| flags | action.flags) & !Self::BASIC;
        let of_header =
            header.flags & !(Header::STACKED_INTERFACES | Header::TESTS_VNI | Header::TESTS_LENGTH);
        Self::of_action(of_actions) | Self::of_header(of_header) | Self::ALWAYS
    }

    pub const fn of_action(flags: u32) -> Self {
        Self(flags as u64)
    }

    const fn of_header(flags: u32) -> Self {
        Self((flags as u64) << Self::HEADER_SHIFT)
    }

    pub const fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// Whether it has any of `features`.
    pub const fn has(self, features: Self) -> bool {
        self.0 & features.0 != 0
    }

    /// Whether the program has this feature, and the policy in force asks for it.
    pub const fn is_asked(self, feature: Self, header: &Header) -> bool {
        self.has(feature) && Self::of_header(header.flags).has(feature)
    }
}

impl BitOr for Features {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        self.or(other)
    }
}
