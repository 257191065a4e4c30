//! Tells from real traffic whether a limit is in force, however busy the machine is.

use std::{
    thread::{available_parallelism, sleep},
    time::{Duration, Instant},
};

use shaper_lab::{flood::flood_during, traffic::Udp, wait_until};

/// The bucket leaks at least this long between two bursts.
const PAUSE: Duration = Duration::from_millis(40);
const BURSTS: u32 = 25;
pub const JUMBO_BYTES: usize = 9000;

#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub frames_per_second: f64,
    pub frame_bytes: usize,
    pub capacity: Duration,
}

impl Limit {
    /// With the default capacity of a rule that polices.
    pub fn pps(frames_per_second: f64) -> Self {
        Self { frames_per_second, frame_bytes: 1250, capacity: Duration::from_millis(250) }
    }

    pub fn mbit(rate: f64) -> Self {
        Self::pps(100.0 * rate)
    }

    /// The same bit rate, which a slow sender can outrun too. The link needs `JUMBO_BYTES` as its MTU.
    pub fn in_jumbo_frames(self) -> Self {
        let frames_per_second =
            self.frames_per_second * self.frame_bytes as f64 / JUMBO_BYTES as f64;
        Self { frames_per_second, frame_bytes: JUMBO_BYTES, ..self }
    }

    /// The most frames that it may pass from `start` until now.
    pub fn bound(self, start: Instant) -> f64 {
        let cpus = available_parallelism().unwrap().get();
        self.frames_in(self.capacity + start.elapsed()) + cpus as f64
    }

    /// Asserts that the streams together get no more than the limit, and at least half of it.
    #[track_caller]
    pub fn assert_holds(self, streams: &[&Udp]) {
        let (start, sent) = self.exceed(streams, BURSTS);
        let arrived = wait_for(streams, self.frames_in(PAUSE * BURSTS) / 2.0);
        let bound = self.bound(start);
        assert!(arrived <= bound, "{arrived} of {sent} arrived, over {bound:.0}: {self:?}");
    }

    #[track_caller]
    pub fn assert_lifted(self, stream: &Udp) {
        let (_, sent) = self.exceed(&[stream], 1);
        // The kernel's own backlog may lose a few.
        wait_for(&[stream], 0.9 * sent);
    }

    /// Sends each stream twice the limit, for as long as `work` runs.
    pub fn exceed_during(self, streams: &[&Udp], work: impl FnOnce()) {
        let send = || streams.iter().for_each(|stream| stream.send(0, self.frame_bytes));
        flood_during(2.0 * self.frames_per_second, send, work);
    }

    /// Sends at three times the rate, until that is half as much again as may pass. Gives when it
    /// began, and how many frames it has sent.
    #[track_caller]
    fn exceed(self, streams: &[&Udp], least_bursts: u32) -> (Instant, f64) {
        let start = Instant::now();
        take_arrivals(streams);
        let (mut sent, mut bursts, mut due) = (0, 0, self.capacity);
        wait_until("the sender has outrun the limit", || {
            let began = Instant::now();
            for _ in 0..(3.0 * self.frames_in(due)) as usize {
                streams[sent % streams.len()].send(0, self.frame_bytes);
                sent += 1;
            }
            sleep(PAUSE);
            (bursts, due) = (bursts + 1, began.elapsed().min(self.capacity));
            bursts >= least_bursts && sent as f64 >= 1.5 * self.bound(start)
        });
        (start, sent as f64)
    }

    fn frames_in(self, time: Duration) -> f64 {
        self.frames_per_second * time.as_secs_f64()
    }
}

/// Asserts that a light stream, such as a game's, loses next to nothing. Gives how many packets
/// its socket has got from anyone.
#[track_caller]
pub fn assert_gets_through(stream: &Udp) -> usize {
    const MARK: u64 = 1;
    for _ in 0..50 {
        stream.send(MARK, 100);
        sleep(Duration::from_millis(20));
    }
    let mut arrived = Vec::new();
    wait_until("45 of 50 light packets have arrived", || {
        arrived.extend(stream.received());
        arrived.iter().filter(|it| **it == MARK).count() >= 45
    });
    arrived.len()
}

fn take_arrivals(streams: &[&Udp]) -> f64 {
    streams.iter().map(|stream| stream.received().len() as f64).sum()
}

#[track_caller]
fn wait_for(streams: &[&Udp], least: f64) -> f64 {
    let mut arrived = 0.0;
    wait_until(&format!("{least:.0} frames have arrived"), || {
        arrived += take_arrivals(streams);
        arrived >= least
    });
    arrived
}
