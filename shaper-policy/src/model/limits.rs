//! How large a policy may be.

pub const MAX_RULES: usize = 16_384;
pub const MAX_CONTAINERS: usize = 4096;
pub const MAX_POOLS: usize = 16_384;
pub const MAX_PLANS: usize = 4096;
pub const MAX_SCHEDULES: usize = 4096;
pub const MAX_SUBSCRIBERS: usize = 500_000;
pub const MAX_SUBSCRIBER_FILES: usize = 31;
/// The prefixes of one list to ban or unban: as many as the tables of bans hold together.
pub const MAX_LISTED_PREFIXES: usize = 1_250_000;
