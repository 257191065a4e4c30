//! How long a stream takes to answer to its window: its round trip, and its pauses.

use crate::{
    abi::{
        connection::{Pace, Probe, Stream, Window, option},
        time::{TICKS_PER_MS, Ticks},
    },
    limiter::stamp::{ROUND_TRIP, since, stamp},
};

/// The unit of a pause, as a shift of ticks.
const PAUSE: u32 = 26;

/// The usual timers: Linux's for probing a small window, and a receiver's for a delayed acknowledgement.
const PROBE_TIMER: Ticks = 210 * TICKS_PER_MS;
const ACK_TIMER: Ticks = 45 * TICKS_PER_MS;

impl Window {
    /// Zero until the handshake has ended.
    pub fn round_trip(self) -> Ticks {
        Ticks::from(self.round_trip) << ROUND_TRIP
    }

    fn set_round_trip(&mut self, time: Ticks) {
        self.round_trip = (time >> ROUND_TRIP).clamp(1, u16::MAX.into()) as u16;
    }
}

impl Stream {
    /// For how long its sender stops when its window is too small.
    pub(super) fn pause(&self) -> Ticks {
        match self.window.get().pause {
            0 if self.handshake.get().options & option::LINUX != 0 => PROBE_TIMER,
            0 => ACK_TIMER,
            pause => Ticks::from(pause) << PAUSE,
        }
    }

    /// Times how long it takes until data beyond `edge` is acknowledged, or the handshake has ended.
    pub fn start_probe(&self, edge: u32, now: Ticks) {
        self.probe.set(Probe { edge, at: stamp(now) });
    }

    /// For the client's stream, once the handshake has ended.
    pub fn time_handshake(&self, servers: &Self, now: Ticks) {
        let elapsed = since(self.probe.get().at, now);
        for stream in [self, servers] {
            let mut window = stream.window.get();
            window.set_round_trip(elapsed);
            stream.window.set(window);
            stream.probe.set(Probe::default());
        }
    }

    /// Ends the probe, if its data has been acknowledged.
    pub(super) fn end_probe(&self, acknowledged: u32, now: Ticks) {
        let (probe, mut window) = (self.probe.get(), self.window.get());
        if probe.at == 0 || acknowledged.wrapping_sub(probe.edge) as i32 <= 0 {
            return;
        }
        self.probe.set(Probe::default());
        let (sample, last) = (since(probe.at, now), window.round_trip());
        // A window that was meant to stop the sender may not have.
        if window.has(Window::PAUSED) && sample > 2 * last + ACK_TIMER / 2 {
            window.pause = ((sample >> PAUSE) + 1).min(u8::MAX.into()) as u8;
            return self.window.set(window);
        }
        // The sender has had nothing to send, unless this happens again and again.
        let is_outlier = sample > 2 * last + 2 * ACK_TIMER;
        let restarts = window.flags >= Window::OUTLIER;
        window.flags = match is_outlier {
            true => window.flags.checked_add(Window::OUTLIER).unwrap_or(window.flags),
            false => window.flags % Window::OUTLIER,
        };
        let pace = self.pace.get();
        let is_longer = match is_outlier {
            true => window.flags >= 3 * Window::OUTLIER,
            // Slow start does not fill the window, and a larger one would only make a queue longer.
            false => !restarts && !pace.has(Pace::BACKLOG),
        };
        // Where it varies, only a window for the longer ones keeps the pace.
        if sample < last {
            // After a cut, far less is no jitter: the link's queue has drained.
            let has_drained = pace.has(Pace::CUT) && sample + sample / 2 < last;
            window.set_round_trip(last - ((last - sample) >> if has_drained { 1 } else { 4 }));
        } else if is_longer && u64::from(window.limit) >= pace.bytes_in(last) {
            window.set_round_trip(sample.min(last + last / 2) + (1 << ROUND_TRIP));
        }
        self.window.set(window);
    }
}
