//! The rows of the part: at which settings each runs, and what it reports.

use super::{
    CONGESTION_CONTROLS,
    columns::*,
    scenarios::{self, Setting},
};
use crate::rig::{
    limiter::Limiter::{self, Htb, Nothing, Police, Unclamped},
    load::Transport,
    scenario::Scenario,
};

/// It runs at every combination of its lists.
pub struct Case {
    pub name: &'static str,
    pub title: &'static str,
    pub scenario: fn(&Setting) -> Scenario,
    pub columns: &'static [Column],
    pub limiters: &'static [Limiter],
    pub mbits: &'static [usize],
    pub flows: &'static [usize],
    pub round_trips_ms: &'static [u64],
    pub congestion_controls: &'static [&'static str],
    pub seconds: usize,
    /// The CPU time of its traffic, where downloads over TCP at its rate take 1.
    pub cost: f64,
    pub is_beside_cake: bool,
    /// That slows every BPF program of the machine a little, for as long as the case runs.
    pub times_programs: bool,
}

/// The others take from it what they do not name.
pub const BULK: Case = Case {
    name: "bulk",
    title: "downloads in one plan",
    scenario: scenarios::bulk,
    columns: &[RESENT, RESENT_LATER, GOODPUT.beside(Htb), FIRST_SECOND, WORST_SECOND, BEST_SECOND],
    limiters: &[Police, Unclamped, Htb],
    mbits: &[10, 100, 1000],
    flows: &[1, 4, 30],
    round_trips_ms: &[2, 20, 80],
    congestion_controls: &CONGESTION_CONTROLS,
    seconds: 7,
    cost: 1.0,
    is_beside_cake: true,
    times_programs: false,
};

const VIDEOS: Case = Case {
    name: "videos",
    title: "a game beside neighbours' videos over TCP, in a pool before a link that is 10% faster",
    scenario: |setting| scenarios::videos(setting, Transport::Tcp),
    columns: &[WAIT, LOSS, USED.beside(Unclamped), CHUNK.beside(Unclamped), RESENT],
    limiters: &[Police, Unclamped, Htb, Nothing],
    mbits: &[50],
    flows: &[4],
    seconds: 16,
    cost: 0.7,
    ..BULK
};

const RAISE: Case = Case {
    name: "raise",
    title: "a plan is raised fivefold",
    scenario: scenarios::raise,
    columns: &[RISING, RISEN, RESENT],
    mbits: &[50],
    flows: &[1],
    seconds: 10,
    // In an emulator the command that raises it takes seconds.
    is_beside_cake: false,
    ..BULK
};

pub const CASES: &[Case] = &[
    BULK,
    Case {
        name: "page",
        title: "a page of 500 kB over a new connection, on an idle plan",
        scenario: scenarios::page,
        columns: &[PAGE.beside(Htb), SLOWEST_PAGE, RESENT],
        mbits: &[10, 50],
        flows: &[1],
        seconds: 6,
        cost: 0.3,
        ..BULK
    },
    VIDEOS,
    #[cfg(feature = "quic")]
    Case {
        name: "quic",
        title: "a game beside neighbours' videos over QUIC, in a pool before a link that is 10% faster",
        scenario: |setting| scenarios::videos(setting, Transport::Quic),
        columns: &[
            WAIT.beside(Unclamped),
            LOSS,
            USED.beside(Unclamped),
            CHUNK.beside(Unclamped),
            RESENT,
        ],
        cost: 2.0,
        ..VIDEOS
    },
    Case {
        name: "call",
        title: "a call of an eighth of a plan beside downloads",
        scenario: scenarios::call,
        columns: &[LOSS, WAIT, USED, RESENT],
        mbits: &[20],
        flows: &[30],
        seconds: 12,
        // A call that is held up sends in bursts.
        cost: 5.0,
        ..BULK
    },
    Case {
        name: "blast",
        title: "a download beside UDP at twice the rate, in one plan",
        scenario: scenarios::blast,
        columns: &[DOWNLOADS, USED, RESENT],
        mbits: &[20],
        flows: &[1],
        seconds: 12,
        cost: 2.0,
        ..BULK
    },
    Case {
        name: "unlike",
        title: "five subscribers of one pool, and how far each is from its due in percent",
        scenario: scenarios::unlike,
        columns: &[
            Column::new("CUBIC, 2 ms", 0, error::<0>),
            Column::new("8 CUBIC, 20 ms", 0, error::<1>),
            Column::new("BBR, 80 ms", 0, error::<2>),
            Column::new("this row's sender", 0, error::<3>),
            Column::new("UDP blast", 0, error::<4>),
            USED,
            RESENT,
        ],
        mbits: &[60],
        flows: &[1],
        round_trips_ms: &[80],
        cost: 1.5,
        seconds: 16,
        ..BULK
    },
    Case {
        name: "home",
        title: "a ping beside downloads, with shaper behind a link that is 5% faster, and HTB before it",
        scenario: scenarios::home,
        columns: &[WAIT, LOSS, USED, RESENT],
        limiters: &[Police, Unclamped, Htb, Nothing],
        mbits: &[50],
        flows: &[4],
        seconds: 12,
        // A relay that is held up makes a queue which a link so little faster is slow to drain.
        cost: 3.0,
        // A kernel with cake has `fq` too, and there shaper delays.
        is_beside_cake: false,
        ..BULK
    },
    RAISE,
    Case {
        name: "stop",
        title: "a neighbour that had four fifths of the pool stops",
        scenario: scenarios::stop,
        is_beside_cake: true,
        ..RAISE
    },
    Case {
        name: "cpu",
        title: "the CPU time of what downloads deliver, with their acknowledgements",
        scenario: scenarios::bulk,
        columns: &[MACHINE_TIME.beside(Unclamped), PROGRAM_TIME.beside(Unclamped), USED],
        limiters: &[Police, Unclamped],
        // So fast that each run has the machine to itself.
        mbits: &[500],
        flows: &[4],
        round_trips_ms: &[20],
        is_beside_cake: false,
        times_programs: true,
        ..BULK
    },
];
