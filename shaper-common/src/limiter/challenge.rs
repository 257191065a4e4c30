//! Has the sender of a SYN prove its address, with no state and no socket.
//!
//! **Approach.** The *challenge* is a SYN-ACK that acknowledges the wrong number. TCP answers that
//! with a reset which has the same number, and later sends its SYN again. The number holds a cookie,
//! so the reset shows that the sender has got the challenge. It earns a *ticket* for its next SYNs.
//!
//! The number lies just below the SYN's own. A NAT that tracks windows takes that for a late
//! acknowledgement and lets it through, which it would not do with any other.
//!
//! **Limits.** That leaves the cookie 15 bits, so one forged reset in 16,000 earns a ticket.

use crate::abi::{
    connection::{ConnectionSet, Status},
    flows::{Tag, WAYS},
    key::{Field, Key, Mask, Secret, scramble},
    time::{TICKS_PER_SECOND, Ticks},
};

/// The window of a challenge. With the cookie, it tells ours from a server's SYN-ACK.
pub const WINDOW: u16 = 65_521;
/// No cookie and no ticket is good for longer after its challenge.
pub const LASTS: Ticks = 20 * TICKS_PER_SECOND;
const COOKIE: u32 = (1 << 15) - 1;
/// A cookie holds for the rest of its 4.3 s, and for the next.
const EPOCH_SHIFT: u32 = 36;
/// In about seconds. Some systems wait 3 s before they send the SYN again.
const TICKET_LASTS: u16 = 8;
/// A browser opens several connections at once.
const SYNS_A_TICKET: u16 = 16;

fn cookie(connection: Tag, epoch: u64) -> u32 {
    scramble(connection.0 ^ scramble(epoch)) as u32
}

/// What the challenge to a SYN with this sequence number acknowledges.
pub fn number(connection: Tag, sequence: u32, now: Ticks) -> u32 {
    sequence.wrapping_sub(sequence.wrapping_sub(cookie(connection, now >> EPOCH_SHIFT)) & COOKIE)
}

pub fn has_cookie(connection: Tag, number: u32, now: Ticks) -> bool {
    let fits = |epoch| (cookie(connection, epoch) ^ number) & COOKIE == 0;
    fits(now >> EPOCH_SHIFT) || fits((now >> EPOCH_SHIFT).wrapping_sub(1))
}

/// A ticket lies in the table of connections. It holds for any source port, since a NAT may choose
/// another after the reset.
pub fn ticket(secret: &Secret, key: &Key) -> Tag {
    const SCOPE: Mask = Mask::ADDRESSES.and(Field::DPORT);
    Tag(secret.hash(key, &SCOPE, 1) | 1)
}

impl ConnectionSet {
    pub fn grant(&self, ticket: Tag, now: Ticks) -> Option<()> {
        let status = Status { sequence: SYNS_A_TICKET, ..Status::new(Status::SYN_SENT, now) };
        self.entries[self.enter(ticket, now)? % WAYS].status.set(status);
        Some(())
    }

    pub fn has_ticket(&self, ticket: Tag) -> bool {
        self.find(ticket).is_some()
    }

    /// Tells whether the ticket was good for one more SYN. Two CPUs at once may spend the same one.
    pub fn spend(&self, ticket: Tag, now: Ticks) -> bool {
        let Some(way) = self.find(ticket) else { return false };
        let word = &self.entries[way % WAYS].status;
        let status = word.get();
        let is_good = status.sequence != 0 && status.age(now) <= TICKET_LASTS;
        if is_good {
            word.replace(status, Status { sequence: status.sequence - 1, ..status });
        }
        is_good
    }
}
