//! The allocator of many nodes, on a test clock, with a broker that delays and loses messages.

use std::{collections::VecDeque, ops::Range, rc::Rc, time::Duration};

use fastrand::Rng;
use shaper_common::abi::side::Side;

use super::{
    allocator::{Allocator, Reading, STEP, Saved},
    credit::{HORIZON, Usage},
    message::{Limit, Message},
    session::LOAN_LIFETIME,
};

pub const RATE: f64 = 1e9;
/// Of a pool, in seconds.
const CAPACITY: f64 = 0.25;
/// The nodes take their steps at this many different moments.
const PHASES: u32 = 5;

pub struct Node {
    pub allocator: Allocator,
    pub rate: f64,
    pub demand: f64,
    pub is_cut_off: bool,
    pub has_full_disk: bool,
    /// Its kernel goes on.
    pub is_dead: bool,
    /// In each step so far.
    passed: Vec<f64>,
    level: f64,
    inbox: Vec<(Duration, Rc<Message>)>,
    /// Each host has been up for another time.
    clock_offset: Duration,
    stepped_at: Duration,
}

pub struct Fleet {
    pub nodes: Vec<Node>,
    pub loss: f64,
    /// Messages that the broker has taken or handed out.
    pub messages: u64,
    /// Every message that was sent, if this is not `None`.
    pub log: Option<Vec<Rc<Message>>>,
    limit: Limit,
    now: Duration,
    loans: VecDeque<(Duration, Rc<Message>)>,
    next_borrower: usize,
    random: Rng,
}

impl Fleet {
    /// All have started at once, and have had time to find each other.
    pub fn settled(nodes: usize, loss: f64) -> Self {
        let mut fleet = Self {
            nodes: Vec::new(),
            loss,
            messages: 0,
            log: None,
            limit: Limit { pool: "tenant".into(), side: Side::In, in_packets: false },
            now: Duration::ZERO,
            loans: VecDeque::new(),
            next_borrower: 0,
            random: Rng::with_seed(nodes as u64),
        };
        (0..nodes).for_each(|_| _ = fleet.join());
        fleet.run(5.0 + nodes as f64 * 0.25);
        fleet
    }

    pub fn join(&mut self) -> &mut Node {
        let clock_offset = Duration::from_secs(self.random.u64(..1_000_000));
        let allocator = self.allocator(self.nodes.len(), Saved::default(), clock_offset);
        self.nodes.push_mut(Node {
            allocator,
            rate: RATE,
            demand: 0.0,
            is_cut_off: false,
            has_full_disk: false,
            is_dead: false,
            passed: vec![0.0; self.steps()],
            level: 0.0,
            inbox: Vec::new(),
            clock_offset,
            stepped_at: self.now,
        })
    }

    pub fn restart(&mut self, node: usize, saved: Saved) {
        self.nodes[node].allocator = self.allocator(node, saved, self.nodes[node].clock_offset);
        self.nodes[node].is_dead = false;
    }

    /// No two wall clocks agree, and one may be set back between two starts.
    fn allocator(&mut self, node: usize, saved: Saved, clock_offset: Duration) -> Allocator {
        let run = 1_000_000 - self.steps() as u64;
        Allocator::new(&format!("n{node}"), run, saved, self.random.fork(), self.now + clock_offset)
    }

    pub fn hear(&mut self, node: usize, message: &Message) {
        let node = &mut self.nodes[node];
        node.allocator.hear(message, self.now + node.clock_offset);
    }

    pub fn is_online(&self, node: usize) -> bool {
        self.nodes[node].allocator.is_online(self.now + self.nodes[node].clock_offset)
    }

    /// As shares of [`RATE`].
    pub fn demand(&mut self, of: impl Fn(usize) -> f64) {
        self.nodes.iter_mut().enumerate().for_each(|(index, node)| node.demand = of(index) * RATE);
    }

    fn steps(&self) -> usize {
        (self.now.as_millis() / STEP.as_millis()) as usize
    }

    /// Gives the steps that it has taken.
    pub fn run(&mut self, seconds: f64) -> Range<usize> {
        let first = self.steps();
        for _ in 0..(seconds / STEP.as_secs_f64()).round() as usize {
            for phase in 0..PHASES as usize {
                self.now += STEP / PHASES;
                (phase..self.nodes.len()).step_by(PHASES as usize).for_each(|node| self.step(node));
                self.hand_out_loans();
            }
        }
        first..self.steps()
    }

    /// The mean rate of some nodes together, as a share of [`RATE`].
    pub fn passed(&self, nodes: Range<usize>, steps: Range<usize>) -> f64 {
        let of = |node: &Node| node.passed[steps.clone()].iter().sum::<f64>();
        self.nodes[nodes].iter().map(of).sum::<f64>()
            / (RATE * STEP.as_secs_f64() * steps.len() as f64)
    }

    pub fn total(&self, steps: Range<usize>) -> f64 {
        self.passed(0..self.nodes.len(), steps)
    }

    fn step(&mut self, index: usize) {
        let (now, node) = (self.now, &mut self.nodes[index]);
        let usage = node.pass_traffic(now);
        let arrived = Vec::from_iter(node.inbox.extract_if(.., |(due, _)| *due <= now));
        if node.is_dead {
            return;
        }
        node.stepped_at = now;
        for (due, message) in arrived.iter().filter(|_| !node.is_cut_off) {
            node.allocator.hear(message, now.max(*due) + node.clock_offset);
        }
        let reading = Reading {
            limit: self.limit.clone(),
            direction: "ingress".into(),
            rate: node.rate,
            usage,
        };
        let readings = if node.rate > 0.0 { &[reading][..] } else { &[] };
        let sent = node.allocator.step(readings, now + node.clock_offset);
        if !node.has_full_disk {
            node.allocator.note_saved(&node.allocator.parts());
        }
        if !node.is_cut_off {
            sent.into_iter().for_each(|message| self.publish(message.into()));
        }
    }

    pub fn publish(&mut self, message: Rc<Message>) {
        self.messages += 1;
        self.log.iter_mut().for_each(|log| log.push(message.clone()));
        if let Message::Loan { .. } = *message {
            self.loans.push_back((self.now, message));
        } else {
            (0..self.nodes.len()).for_each(|node| self.deliver(node, message.clone()));
        }
    }

    /// As a queue does: to its consumers in turn.
    fn hand_out_loans(&mut self) {
        self.loans.retain(|(sent, _)| self.now - *sent < LOAN_LIFETIME);
        let consumes = |node: &Node| {
            !node.is_dead && node.allocator.holdings.values().any(|it| it.credit.wants_loans)
        };
        let consumers =
            Vec::from_iter((0..self.nodes.len()).filter(|it| consumes(&self.nodes[*it])));
        while !consumers.is_empty()
            && let Some((_, loan)) = self.loans.pop_front()
        {
            let next = consumers
                [consumers.partition_point(|it| *it < self.next_borrower) % consumers.len()];
            self.next_borrower = next + 1;
            self.deliver(next, loan);
        }
    }

    fn deliver(&mut self, node: usize, message: Rc<Message>) {
        self.messages += 1;
        if self.random.f64() >= self.loss {
            self.nodes[node]
                .inbox
                .push((self.now + Duration::from_millis(self.random.u64(10..=100)), message));
        }
    }
}

impl Node {
    /// A fluid through the kernel's bucket, whose level is a time.
    fn pass_traffic(&mut self, now: Duration) -> Usage {
        let (step, may_borrow) = (STEP.as_secs_f64(), now - self.stepped_at <= HORIZON);
        let holding = self.allocator.holdings.values().next();
        let part = holding.map_or(0.0, |it| if may_borrow { it.part() } else { it.own });
        let busy = (self.demand * step / part.max(1e-9)).min(CAPACITY - self.level + step);
        let idle = (step - self.level - busy).max(0.0);
        self.level = (self.level + busy - step).max(0.0);
        self.passed.push(busy * part);
        Usage { elapsed: STEP, idle: idle / step, offered: self.demand * step }
    }
}
