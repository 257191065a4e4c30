//! What a node borrows and lends of one limit.
//!
//! It lends only what it has already been allowed and has left unused. So nothing is ever promised,
//! nothing has to be called back, and a message that is lost can only lower the total.

use std::time::Duration;

/// Credit is spent at the rate that would use it up in this time. The kernel keeps to that rate for
/// no longer, so a daemon that dies has spent no more than it had.
pub const HORIZON: Duration = Duration::from_millis(200);
/// How much more than its demand a node asks for. TCP shows no demand beyond what it gets.
const HEADROOM: f64 = 1.25;
/// What is left of a peak in demand after each step.
const DECAY: f64 = 0.8;

/// What has happened in the kernel since the last step.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub elapsed: Duration,
    /// The share of that time in which the pool's bucket was empty.
    pub idle: f64,
    /// What it has passed or dropped.
    pub offered: f64,
}

#[derive(Default)]
pub struct Credit {
    balance: f64,
    /// A second, on top of its own part.
    pub borrowed: f64,
    pub demand: f64,
    peak: f64,
    pub wants_loans: bool,
}

impl Credit {
    pub fn receive(&mut self, amount: f64) {
        self.balance += amount;
    }

    /// Gives what there is to lend. The node has had `own` of the whole `rate`.
    pub fn step(&mut self, Usage { elapsed, idle, offered }: Usage, own: f64, rate: f64) -> f64 {
        let (horizon, recent) = (HORIZON.as_secs_f64(), elapsed.min(HORIZON).as_secs_f64());
        let offered = offered / elapsed.as_secs_f64().max(horizon / 4.0);
        self.demand += (offered - self.demand) * (1.0 - DECAY);
        self.peak = offered.max(self.peak * DECAY);
        let unused = (own + self.borrowed) * recent * idle;

        let (wanted, most) = ((self.peak * HEADROOM - own).max(0.0), (rate - own).max(0.0));
        let balance = (self.balance - self.borrowed * recent).max(0.0);
        self.balance = balance.min(wanted.min(most) * horizon * 1.5);
        self.borrowed = (self.balance / horizon).min(wanted.min(most));
        self.wants_loans = most > 0.0 && self.borrowed < wanted;
        // With the whole rate at one node, a surplus would only go round and pile up.
        let surplus = if wanted < most { balance - self.balance } else { 0.0 };
        (unused + surplus).min(rate * horizon)
    }
}
