//! Runs XDP programs under `BPF_PROG_TEST_RUN`, with the source address varied in the kernel.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use aya::{
    Ebpf,
    maps::{Array, Map, ProgramArray},
    programs::{ProgramFd, TestRun, TestRunOptions, Xdp, loaded_programs},
};
use serde_json::Value as Json;
use shaper_lab::{frame::Frame, net::Pair, shaper::Shaper};

use crate::{
    Bench,
    samples::{Samples, in_turns},
};

/// A turn has about this long, within these numbers of packets.
const TURN_NS: f64 = 40e6;
const PACKETS: [u32; 2] = [1 << 15, 1 << 19];
const ROUNDS: usize = 21;

/// By the mask on a running number.
pub const SOURCES: [(&str, u32); 4] =
    [("1", 0), ("1k", (1 << 10) - 1), ("64k", (1 << 16) - 1), ("random", u32::MAX)];

/// The limit of the textbook limiter.
pub const PER_SOURCE: &str = "per = 'src'\nrate = '100pps'\ncapacity = 25";

/// As `vary_source` makes them.
pub fn source(number: u32) -> Ipv4Addr {
    number.wrapping_mul(0x9e37_79b1).into()
}

#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    /// In both families the same four bytes of the header vary, so each IPv6 source has a /64 of its own.
    pub fn source(self, number: u32) -> IpAddr {
        let varied = source(number);
        match self {
            Self::V4 => varied.into(),
            Self::V6 => {
                Ipv6Addr::from_bits(0x2001_0db8 << 96 | u128::from(varied.to_bits()) << 64 | 1)
                    .into()
            }
        }
    }

    pub fn frame(self) -> Frame {
        if self == Self::V4 { Frame::default() } else { Frame::between("2001:db8::1", "3fff::2") }
    }

    pub fn frame_from(self, number: u32) -> Frame {
        Frame { src: self.source(number), ..self.frame() }
    }

    /// The type of a set of addresses, and the source of a packet.
    pub fn in_nftables(self) -> (&'static str, &'static str) {
        if self == Self::V4 { ("ipv4_addr", "ip saddr") } else { ("ipv6_addr", "ip6 saddr") }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(if *self == Self::V4 { "IPv4" } else { "IPv6" })
    }
}

/// Fair pools of one rate, over a rule `a` with a bucket for each source.
pub fn tree_of_three(rate: &str) -> String {
    let pools = [("top", ""), ("middle", "parent = 'top'"), ("low", "parent = 'middle'")]
        .map(|(name, parent)| format!("[[pool]]\nname = '{name}'\nrate = '{rate}'\n{parent}\n"));
    pools.concat() + "[[rule]]\nname = 'a'\nper = 'src'\nrate = '100gbit'\npool = 'low'"
}

pub struct Harness {
    pub object: Ebpf,
    number: u32,
}

/// Starts a daemon at XDP, and gives its program.
pub fn shaper_program(shaper: &mut Shaper, sections: &str) -> ProgramFd {
    shaper.start_with(&format!("hook = 'xdp'\n{sections}"));
    let link: Json =
        serde_json::from_str(&shaper.namespace.run("ip -json link show eth0")).unwrap();
    loaded_programs()
        .flatten()
        .find(|it| link[0]["xdp"]["prog"]["id"] == it.id())
        .unwrap()
        .fd()
        .unwrap()
}

/// Gives `measure` the programs of daemons that run these policies, after `prepare`.
pub fn with_programs(
    bench: &Bench,
    policies: &[String],
    prepare: impl Fn(&Shaper),
    measure: impl FnOnce(Vec<ProgramFd>),
) {
    let pairs = Vec::from_iter(policies.iter().map(|_| Pair::create()));
    let started = pairs.iter().zip(policies).map(|(pair, policy)| {
        let mut shaper = bench.shaper(&pair.receiver);
        prepare(&shaper);
        (shaper_program(&mut shaper, policy), shaper)
    });
    let (programs, _shapers): (_, Vec<_>) = started.unzip();
    measure(programs);
}

impl Harness {
    pub fn new(bench: &Bench) -> Self {
        let mut harness = Self { object: Ebpf::load_file(&bench.baselines).unwrap(), number: 0 };
        for name in
            ["vary_source", "empty", "pass", "send_back", "floor", "textbook", "redirect", "sink"]
        {
            harness.program(name).load().unwrap();
        }
        harness
    }

    pub fn program(&mut self, name: &str) -> &mut Xdp {
        self.object.program_mut(name).unwrap().try_into().unwrap()
    }

    pub fn map(&mut self, name: &str) -> &mut Map {
        self.object.map_mut(name).unwrap()
    }

    pub fn baseline(&mut self, name: &str) -> ProgramFd {
        self.program(name).fd().unwrap().try_clone().unwrap()
    }

    /// Nanoseconds a packet, with the harness's own included.
    pub fn run(&mut self, subject: &ProgramFd, frame: &Frame, mask: u32, packets: u32) -> f64 {
        const SCATTER: u32 = 0x9e37_79b1;
        self.repeat(
            subject,
            &frame.bytes(),
            [mask, frame.ip_offset() as u32 + 12, SCATTER],
            packets,
        )
    }

    /// The same, with the number at `offset` rising by `step` from packet to packet.
    pub fn count_up(
        &mut self,
        subject: &ProgramFd,
        frame: &[u8],
        (offset, step): (u32, u32),
        packets: u32,
    ) -> f64 {
        self.repeat(subject, frame, [u32::MAX, offset, step], packets)
    }

    fn repeat(
        &mut self,
        subject: &ProgramFd,
        frame: &[u8],
        [mask, offset, factor]: [u32; 3],
        packets: u32,
    ) -> f64 {
        ProgramArray::try_from(self.map("SUBJECT")).unwrap().set(0, subject, 0).unwrap();
        let sources = [self.number, mask, offset, factor];
        Array::<_, [u32; 4]>::try_from(self.map("SOURCES")).unwrap().set(0, sources, 0).unwrap();
        self.number = self.number.wrapping_add(packets);
        let result = self
            .program("vary_source")
            .test_run(TestRunOptions {
                data_in: Some(frame),
                repeat: packets,
                ..TestRunOptions::default()
            })
            .unwrap();
        assert_ne!(result.return_value, 0, "the tail call failed");
        result.duration.as_nanos() as f64
    }

    /// Compares the subjects in turn with the floor, which comes first.
    pub fn over_the_floor(
        &mut self,
        subjects: &[ProgramFd],
        frame: &Frame,
        mask: u32,
    ) -> (Samples, Vec<Samples>) {
        let floor = self.baseline("floor");
        let mut costs =
            self.compare(&Vec::from_iter([&floor].into_iter().chain(subjects)), frame, mask);
        (costs.remove(0), costs)
    }

    /// Nanoseconds a packet for each subject, less those of an empty program.
    pub fn compare(&mut self, subjects: &[&ProgramFd], frame: &Frame, mask: u32) -> Vec<Samples> {
        let empty = self.baseline("empty");
        let subjects = [subjects, &[&empty]].concat();
        let mut last = vec![0.0; subjects.len()];
        let mut costs = in_turns(ROUNDS, subjects.len(), |subject| {
            let packets = ((TURN_NS / last[subject]) as u32).clamp(PACKETS[0], PACKETS[1]);
            last[subject] = self.run(subjects[subject], frame, mask, packets);
            last[subject]
        });
        let harness = costs.pop().unwrap();
        costs.iter().map(|cost| cost - &harness).collect()
    }
}
