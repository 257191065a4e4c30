//! Which way a packet goes: through an interface, and for the rule or subscriber that it matches.

use core::ops::{Index, IndexMut};

use bytemuck::Zeroable;

use super::word::opaque;

/// Declares an enum of two values that indexes a pair.
macro_rules! pair_index {
    ($(#[$doc:meta])* $name:ident { $(#[$doc0:meta])* $first:ident, $(#[$doc1:meta])* $second:ident }) => {
        $(#[$doc])*
        #[repr(u32)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Zeroable)]
        pub enum $name {
            $(#[$doc0])* $first = 0,
            $(#[$doc1])* $second = 1,
        }

        impl $name {
            pub const BOTH: [Self; 2] = [Self::$first, Self::$second];

            /// Goes by the lowest bit.
            pub const fn from_bit(bits: u32) -> Self {
                if bits & 1 == 0 { Self::$first } else { Self::$second }
            }

            /// The verifier does not know an enum's range, so this keeps a mask in the bytecode.
            fn position(self) -> usize {
                opaque(self as usize) & 1
            }
        }

        impl<T> Index<$name> for [T; 2] {
            type Output = T;

            fn index(&self, index: $name) -> &T {
                &self[index.position()]
            }
        }

        impl<T> IndexMut<$name> for [T; 2] {
            fn index_mut(&mut self, index: $name) -> &mut T {
                &mut self[index.position()]
            }
        }
    };
}

pair_index! {
    /// The way that a packet crosses an interface.
    Direction { Ingress, Egress }
}

pair_index! {
    /// Each rule, subscriber and pool has two sides, with a bucket and counters for each.
    Side {
        /// A rule's ingress, or a subscriber's download.
        In,
        /// A rule's egress, or a subscriber's upload.
        Out
    }
}

/// For a rule. A subscriber's side follows from the packet's addresses instead.
impl From<Direction> for Side {
    fn from(direction: Direction) -> Self {
        Self::from_bit(direction as u32)
    }
}
