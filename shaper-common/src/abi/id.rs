//! What the kernel knows a rule, a subscriber or a pool by.

/// It follows from the name, so buckets and counters stay with the name through edits, restarts and upgrades.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Id(pub u64);

impl Id {
    pub fn of_rule(name: &str) -> Self {
        Self(Self::of_subscriber(name).0 & !1)
    }

    pub fn of_subscriber(name: &str) -> Self {
        Self(xxhash_rust::xxh3::xxh3_64(name.as_bytes()) | 0b11)
    }

    pub fn of_pool(name: &str) -> Self {
        Self(Self::of_subscriber(name).0 & !0b10)
    }

    pub fn is_rule(self) -> bool {
        self.0 & 1 == 0
    }

    pub fn is_subscriber(self) -> bool {
        self.0 & 0b11 == 0b11
    }
}
