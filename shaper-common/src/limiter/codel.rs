//! Tells bulk senders to slow down before a bucket is full, in the manner of CoDel. The wait is
//! known on arrival, which spares the signal a trip through the queue.

use crate::abi::{
    time::{TICKS_PER_MS, Ticks},
    word::Word,
};

const TARGET: Ticks = 6 * TICKS_PER_MS;
/// Senders that take so many signals are near or numerous, and stay busy with half the target.
const MANY_SIGNALS: u64 = 2;
const INTERVAL: Ticks = 100 * TICKS_PER_MS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Congestion {
    None,
    /// Marks cost nothing, so they need not wait for a standing queue. This is no reason to drop.
    Sudden,
    /// The level has stood too high for too long: mark or drop this packet.
    Standing,
}

/// A bucket, as one packet finds it.
pub struct Backlog {
    /// The level ahead of the packet, and ahead of its last segment.
    pub ahead: Ticks,
    pub level: Ticks,
    pub capacity: Ticks,
    /// The cost of a full frame.
    pub frame: Ticks,
    /// Its level is a wait. That of a policer delays nobody.
    pub is_queue: bool,
    /// No earlier packet is still waiting.
    pub is_first: bool,
}

impl Backlog {
    /// Asks whether the packet should carry a signal. With no word for CoDel's state, only a sudden
    /// rise is signalled. Races cost a signal more or less.
    pub fn congestion(&self, codel: Option<&Word>, can_mark: bool, now: Ticks) -> Congestion {
        let target = self.target(Control(codel.map_or(0, Word::get)));
        let is_above = self.level >= target;
        let is_spared = is_above && !can_mark && self.is_thin();
        let sudden = if self.is_queue { target.max(self.capacity / 8) } else { self.capacity / 2 };
        match codel {
            Some(codel) if !is_spared && signal_is_due(codel, is_above, now) => {
                Congestion::Standing
            }
            _ if self.level > sudden => Congestion::Sudden,
            _ => Congestion::None,
        }
    }

    fn target(&self, control: Control) -> Ticks {
        if !self.is_queue {
            return self.capacity / 4;
        }
        // A slow queue needs two frames in it to stay busy.
        (TARGET >> u32::from(control.count() >= MANY_SIGNALS)).max(2 * self.frame)
    }

    /// After a loss TCP waits for a timer, unless enough is on its way to bring acknowledgements.
    fn is_thin(&self) -> bool {
        self.is_queue && (self.ahead + TARGET < 6 * self.frame || self.is_first)
    }
}

/// A time, and a state in its lowest bits.
#[derive(Clone, Copy)]
struct Control(u64);

impl Control {
    const STATE: u64 = 0xffff;
    /// The level is above the target, and the time is that of the next signal.
    const ABOVE: u64 = 0x8000;
    const COUNT: u64 = 0x3fff;

    fn new(time: Ticks, state: u64) -> Self {
        Self((time + Self::STATE) & !Self::STATE | state)
    }

    fn time(self) -> Ticks {
        self.0 & !Self::STATE
    }

    /// How many signals there have been lately.
    fn count(self) -> u64 {
        self.0 & Self::COUNT
    }
}

fn signal_is_due(codel: &Word, is_above: bool, now: Ticks) -> bool {
    let control = Control(codel.get());
    let (was_above, count) = (control.0 & Control::ABOVE != 0, control.count());
    if is_above == was_above && (!is_above || now < control.time()) {
        return false;
    }
    let next = if !is_above {
        Control::new(now, count)
    } else if was_above {
        let count = (count + 1).min(Control::COUNT);
        Control::new(now + INTERVAL * 16 / root(count * 256), Control::ABOVE | count)
    } else {
        // A sender that was held back just now needs about as many signals again.
        let count = if now < control.time() + 16 * INTERVAL { count.saturating_sub(2) } else { 0 };
        Control::new(now + INTERVAL, Control::ABOVE | count)
    };
    codel.set(next.0);
    is_above && was_above
}

/// Newton's square root, close enough for `256..1 << 22`. `isqrt` would need a table.
fn root(square: u64) -> u64 {
    (0..6).fold(128, |guess: u64, _| ((guess + square / guess) / 2) | 1)
}
