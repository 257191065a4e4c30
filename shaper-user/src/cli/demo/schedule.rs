//! How far the senders have got.
//!
//! A sender that made up for a stall of the machine would send one large burst, and a limit would
//! rightly drop some of it, however low the sender's average rate. So the schedule pauses instead.

use std::time::{Duration, Instant};

/// Ten packets of a sender at 2 Mbit/s. When a flood begins, the demo's pool has room for 25.
const LONGEST_STEP: Duration = Duration::from_millis(50);

pub struct Schedule {
    /// The senders have sent what was due by this time.
    pub elapsed: Duration,
    advanced_at: Instant,
}

impl Schedule {
    pub fn start() -> Self {
        Self { elapsed: Duration::ZERO, advanced_at: Instant::now() }
    }

    pub fn advance(&mut self) -> Duration {
        let now = Instant::now();
        self.elapsed += (now - self.advanced_at).min(LONGEST_STEP);
        self.advanced_at = now;
        self.elapsed
    }
}
