//! How long a link's queue is, as far as all hosts beyond it agree. Times are in seconds.
//!
//! A queue at the link delays every connection that crosses it. One bad Wi-Fi or one slow server
//! delays only its own. So the queue is what even the hosts that are least delayed have on top of
//! their own shortest round trips.

use std::{hash::BuildHasher, net::IpAddr, time::Duration};

use foldhash::{HashMap, fast::FixedState};

use super::controller::THRESHOLD;

const MOST_PEERS: usize = 256;
/// A host that is newer than this may have known the link only with its queue.
const KNOWN_AFTER: f64 = 2.0;
/// A sample tells of the present for so long, beyond its own round trip.
const FRESH: f64 = 0.4;
/// A host's samples count in groups of this length, each by its shortest.
const GROUP: f64 = 0.04;
/// How long a silent host is remembered: while there is room, and while there is none.
const KEPT: [f64; 2] = [600.0, 5.0];
/// A shortest round trip that has not been seen again for so long no longer holds.
const BASELINE_LASTS: f64 = 180.0;

#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub peer: u32,
    pub seconds: f64,
    /// Otherwise it may be too long.
    pub is_exact: bool,
    /// The user has named the host, as one that answers promptly.
    pub is_ping: bool,
    pub at: f64,
}

impl Sample {
    pub fn of_ping(address: IpAddr, time: Duration, at: f64) -> Self {
        let peer = FixedState::default().hash_one(address) as u32;
        Self { peer, seconds: time.as_secs_f64(), is_exact: true, is_ping: true, at }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Delay {
    pub queue: f64,
    /// The whole round trip that has shown it, and when that ended.
    pub round_trip: f64,
    pub at: f64,
    /// Several hosts have shown it, or one that is pinged.
    pub is_confirmed: bool,
}

struct Peer {
    is_pinged: bool,
    since: f64,
    baseline: f64,
    baseline_at: f64,
    /// The shortest round trip of the last two groups, the newer first, each with its time.
    latest: [(f64, f64); 2],
}

#[derive(Default)]
pub struct Peers(HashMap<u32, Peer>);

impl Peers {
    pub fn note(&mut self, Sample { peer, seconds, is_exact, is_ping, at }: Sample) {
        let has_room = self.0.len() < MOST_PEERS || is_ping;
        let Some(peer) = self.0.get_mut(&peer) else {
            let new = Peer {
                is_pinged: is_ping,
                since: at,
                baseline: seconds,
                baseline_at: at,
                latest: [(seconds, at); 2],
            };
            return self.0.extend(has_room.then_some((peer, new)));
        };
        if seconds <= peer.baseline + THRESHOLD / 4.0 {
            (peer.baseline, peer.baseline_at) = (peer.baseline.min(seconds), at);
        } else if !is_exact && seconds > peer.baseline + THRESHOLD {
            return;
        }
        let [newer, older] = peer.latest;
        peer.latest = if at - newer.1 < GROUP {
            [(newer.0.min(seconds), newer.1), older]
        } else {
            [(seconds, at), newer]
        };
    }

    /// Gives `None` if no host has been heard lately.
    pub fn delay(&mut self, is_steady: bool, now: f64) -> Option<Delay> {
        let kept = KEPT[usize::from(self.0.len() >= MOST_PEERS)];
        self.0.retain(|_, it| now - it.latest[0].1 < kept);
        let mut delays =
            Vec::from_iter(self.0.values_mut().filter_map(|it| it.delay(is_steady, now)));
        delays.sort_by(|a, b| a.queue.total_cmp(&b.queue));
        // Of many hosts, a few always have a baseline that is too high.
        let lowest = delays.get(delays.len().checked_sub(1)? / 5)?;
        Some(Delay { is_confirmed: lowest.is_confirmed || delays.len() > 1, ..*lowest })
    }

    /// Takes the present round trips as the shortest, for when the route has changed.
    pub fn start_afresh(&mut self, now: f64) {
        self.0.retain(|_, it| it.is_fresh(now));
        self.0.values_mut().for_each(|it| (it.baseline, it.baseline_at) = (it.latest[0].0, now));
    }
}

impl Peer {
    fn is_fresh(&self, now: f64) -> bool {
        now - self.latest[0].1 < FRESH + 2.0 * self.latest[0].0
    }

    fn delay(&mut self, is_steady: bool, now: f64) -> Option<Delay> {
        if !self.is_fresh(now) {
            return None;
        }
        // One late acknowledgement is no queue.
        let [newer, older] = self.latest;
        let (round_trip, at) =
            if older.0 < newer.0.min(self.baseline + THRESHOLD) && newer.1 - older.1 < FRESH {
                older
            } else {
                newer
            };
        if is_steady && now - self.baseline_at > BASELINE_LASTS {
            (self.baseline, self.baseline_at) = (round_trip, now);
        }
        let queue = (round_trip - self.baseline).max(0.0);
        let is_credible =
            now - self.since > KNOWN_AFTER || queue > THRESHOLD || round_trip < THRESHOLD;
        is_credible.then_some(Delay { queue, round_trip, at, is_confirmed: self.is_pinged })
    }
}
