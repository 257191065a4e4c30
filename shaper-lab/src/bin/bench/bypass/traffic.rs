//! The frames of 3,000 subscribers, both ways.

use std::net::Ipv4Addr;

use shaper_lab::frame::{Frame, Segment};

pub const SUBSCRIBERS: u32 = 3000;
/// Frames that go one way in a row.
const BURST: u32 = 64;
const BURSTS: u32 = 128;
const PAYLOAD: usize = 1500 - 54;

/// Bursts that go up and down in turn.
pub type Round = Vec<Vec<Vec<u8>>>;

pub fn count(round: &Round) -> usize {
    round.iter().map(Vec::len).sum()
}

pub fn address(subscriber: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(100, 64, 0, 0).to_bits() + subscriber)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Load {
    /// UDP, as is the next.
    Small,
    Large,
    /// A download for each subscriber, with an acknowledgement for each segment.
    Tcp,
}

impl Load {
    pub const ALL: [Self; 3] = [Self::Small, Self::Large, Self::Tcp];

    pub fn name(self) -> &'static str {
        ["60", "1500", "tcp"][self as usize]
    }

    pub fn mean_len(self) -> f64 {
        [60.0, 1500.0, 780.0][self as usize]
    }
}

pub struct Traffic {
    load: Load,
    /// In no order, so that no cache can guess the next.
    order: Vec<u32>,
    /// The frames so far, each way.
    sent: u32,
}

impl Traffic {
    pub fn new(load: Load) -> Self {
        let mut order = Vec::from_iter(0..SUBSCRIBERS);
        fastrand::Rng::with_seed(1).shuffle(&mut order);
        Self { load, order, sent: 0 }
    }

    pub fn half(mut self, half: u32) -> Self {
        self.order.retain(|subscriber| subscriber % 2 == half);
        self
    }

    /// It warms the tables up, or has the handshakes.
    pub fn opening(&mut self) -> Round {
        if self.load != Load::Tcp {
            return self.next_round();
        }
        let steps =
            [(0, Segment::SYN, 0), (0, Segment::SYN | Segment::ACK, 1), (1, Segment::ACK, 1)];
        let bursts = steps.into_iter().zip([true, false, true]).map(
            |((sequence, flags, acknowledged), is_up)| {
                let options = if flags == Segment::ACK { Vec::new() } else { Segment::offer(7) };
                let segment = Segment {
                    sequence,
                    flags,
                    acknowledged,
                    options,
                    window: 8000,
                    ..Segment::default()
                };
                self.order
                    .iter()
                    .map(|it| addressed(frame(*it, is_up).carrying(&segment), is_up))
                    .collect()
            },
        );
        bursts.collect()
    }

    pub fn next_round(&mut self) -> Round {
        let bursts = (0..BURSTS).map(|burst| {
            let first = self.sent + burst / 2 * BURST;
            (first..first + BURST).map(|number| self.frame(number, burst % 2 == 0)).collect()
        });
        let round = bursts.collect();
        self.sent += BURSTS / 2 * BURST;
        round
    }

    fn frame(&self, number: u32, is_up: bool) -> Vec<u8> {
        let count = self.order.len() as u32;
        let (frame, next) = (
            frame(self.order[(number % count) as usize], is_up),
            1 + number / count * PAYLOAD as u32,
        );
        let segment = Segment { flags: Segment::ACK, window: 8000, ..Segment::default() };
        let bytes = match self.load {
            Load::Small | Load::Large => frame.sized(self.load.mean_len() as usize).bytes(),
            Load::Tcp if is_up => {
                frame.carrying(&Segment { sequence: 1, acknowledged: next, ..segment })
            }
            Load::Tcp => frame.carrying(&Segment {
                sequence: next,
                acknowledged: 1,
                payload: PAYLOAD,
                ..segment
            }),
        };
        addressed(bytes, is_up)
    }
}

fn frame(subscriber: u32, is_up: bool) -> Frame {
    let up = Frame { src: address(subscriber).into(), ..Frame::default() };
    if is_up { up } else { up.reversed() }
}

fn addressed(mut bytes: Vec<u8>, is_up: bool) -> Vec<u8> {
    let macs = [is_up, !is_up].map(|is_outside| [2, 0, 0, 0, 1, is_outside.into()]);
    bytes[..12].copy_from_slice(macs.as_flattened());
    bytes
}
