//! Offers frames to a policy.

use std::sync::{Arc, Mutex};

use aya::{
    maps::Array,
    programs::{TestRun, TestRunOptions},
};
use nix::sched::sched_getcpu;
use shaper_common::{
    abi::{
        ban::{Origin, Prefix},
        key::{Secret, scramble},
        side::Direction,
        time::TICKS_PER_NS,
    },
    bypass::{BypassTable, Port},
    classify::Metadata,
    features::Features,
    machine::Machine,
    parse::Envelope,
    ruling::Disposition,
};
use shaper_datapath::{
    Datapath, OnFailure, Options,
    bpf::{interfaces, programs::Programs},
};
use shaper_engine::{
    clock::moment,
    memory::{bans::BanReading, region::Words},
    report::{
        flows::Flows,
        stats::{Counters, Stats},
    },
    view::{View, machines::InProcess},
};
use shaper_lab::{frame::Frame, traffic::pin_to_cpu};
use shaper_policy::{
    Policy,
    compile::{Compiler, Host},
    fixtures::policy,
};

pub const SECOND: u64 = 1_000_000_000;
/// Test runs come in on the loopback.
const INTERFACE: u32 = 1;
const XDP_PASS: u32 = 2;
const XDP_TX: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Engine {
    Core,
    Xdp,
    Tc,
    /// With TC behind it.
    Bypass,
}

/// Verifying takes an emulator seconds, so tests pass the programs on.
static SPARE: Mutex<Vec<Datapath>> = Mutex::new(Vec::new());

pub struct Rig {
    pub engine: Engine,
    pub view: Arc<View>,
    pub datapath: Option<Datapath>,
    pub ns: u64,
    pub egress: bool,
    /// The firewall mark of the frames, which XDP does not see.
    pub mark: u32,
    /// The last frame as it went on, and the time that TC stamped on it.
    pub sent: Vec<u8>,
    pub departure_ns: u64,
    /// It has gone back as a challenge.
    pub is_challenged: bool,
    pub has_bypassed: bool,
    /// That of a bypass, with any further flags.
    pub lease: u64,
    /// Those that the core has made.
    bans: Vec<(Prefix, BanReading)>,
}

fn interface_names() -> Vec<(u32, String)> {
    vec![(INTERFACE, "eth0".into())]
}

/// The same in every run, so that no verdict depends on luck.
fn secret() -> Secret {
    Secret(std::array::from_fn(|n| [1, 2].map(|half| scramble(2 * n as u64 + half))))
}

/// The program leaves the frame in `sent`, with its edits.
fn run_on<'a>(frame: &'a [u8], sent: &'a mut Vec<u8>) -> TestRunOptions<'a> {
    sent.resize(frame.len(), 0);
    TestRunOptions { data_in: Some(frame), data_out: Some(sent), ..TestRunOptions::default() }
}

fn set_clock(programs: &mut Programs, ns: u64) {
    Array::try_from(programs.map("CLOCK_NS").unwrap()).unwrap().set(0, ns, 0).unwrap();
}

fn set_tick(programs: &mut Programs, ns: u64) {
    Array::try_from(programs.map("CLOCK_NS").unwrap()).unwrap().set(1, ns, 0).unwrap();
}

fn enforce(datapath: &mut Datapath, policy: Policy, ns: u64) -> Arc<View> {
    set_clock(&mut datapath.programs, ns);
    let view = Arc::new(datapath.stage(&Arc::new(policy), Host::with(interface_names())).unwrap());
    let programs = &mut datapath.programs;
    let (loaded, needed) = (programs.features(), view.features());
    // Verifying takes an emulator seconds, so a process that goes on to other features loads them all.
    if loaded | needed != loaded {
        let all = Features(Features::OF_POLICIES.0 & !Features::CGROUPS_IN.0);
        programs.fit(if loaded.has(Features::STAGES) { all | needed } else { needed }).unwrap();
    }
    datapath.publish(&view, OnFailure::Refuse).unwrap();
    datapath.allocator.keep_only(&view.policy, &view.memory);
    view
}

fn clear<'a, T: Words + 'a>(records: impl Iterator<Item = &'a T>) {
    let blank = T::zeroed();
    records.for_each(|record| record.copy_from(&blank));
}

impl Rig {
    pub fn new(engine: Engine, sections: &str) -> Self {
        Self::with(engine, policy(&format!("[daemon]\nmax_flows = 16384\n{sections}")))
    }

    /// With one rule, `a`, whose fields are parted by semicolons.
    pub fn rule(engine: Engine, fields: &str) -> Self {
        Self::new(engine, &format!("[[rule]]\nname = 'a'\n{}", fields.replace(';', "\n")))
    }

    pub fn with(engine: Engine, policy: Policy) -> Self {
        if engine == Engine::Core {
            let view = View::offline(Arc::new(policy), interface_names(), moment()).unwrap();
            let view = Arc::new(view.recompiled(view.host.clone(), secret(), moment()));
            return Self::around(engine, view, None);
        }
        // A CPU keeps the charge for its last batch to itself, so exact counts need one CPU.
        pin_to_cpu(sched_getcpu().unwrap());
        let max_flows = policy.settings.max_flows;
        let spare = SPARE
            .lock()
            .unwrap()
            .extract_if(.., |it| it.compiler.dimensions.sets * 4 == max_flows)
            .next();
        let options = Options { test_clock: true, ..Options::default() };
        let mut datapath =
            spare.unwrap_or_else(|| Datapath::open(None, None, max_flows, options).unwrap());
        datapath.compiler = Compiler::new(datapath.compiler.dimensions, secret());
        interfaces::introduce(&mut datapath.programs, &interface_names()).unwrap();
        datapath.allocator.keep_only(&Policy::default(), &datapath.maps.memory);
        set_tick(&mut datapath.programs, 0);
        let view = enforce(&mut datapath, policy, 0);
        let memory = &view.memory;
        clear(memory.flows.iter().filter(|set| set.buckets.iter().any(|it| it.tag.get() != 0)));
        clear(
            memory
                .quotas
                .iter()
                .flat_map(|table| table.iter())
                .filter(|set| set.tags.iter().any(|it| it.get() != 0)),
        );
        clear(
            memory.connections.iter().filter(|set| set.entries.iter().any(|it| it.tag.get() != 0)),
        );
        clear(memory.nodes.iter().filter(|set| set.0.iter().any(|it| it.tag.get() != 0)));
        clear(
            memory
                .counters
                .iter()
                .flat_map(|plane| plane.iter().take(view.dimensions.reserved_slots() as usize)),
        );
        let sources = memory.sources.iter().chain(memory.strikes.iter());
        clear(sources.filter(|set| set.0.iter().any(|it| it.get() != 0)));
        for (bans, origin) in Origin::ALL.map(|origin| (&datapath.maps.bans, origin)) {
            bans.all(origin)
                .unwrap()
                .into_iter()
                .for_each(|(prefix, _)| bans.remove(origin, prefix));
        }
        clear(memory.defenders.iter());
        memory.floods.iter().flat_map(Words::words).for_each(|word| word.set(0));
        clear(memory.fragments.iter());
        clear(memory.cpus.iter());
        clear(memory.host.iter());
        clear(datapath.bypasses.table.iter());
        Self::around(engine, view, Some(datapath))
    }

    fn around(engine: Engine, view: Arc<View>, datapath: Option<Datapath>) -> Self {
        Self {
            engine,
            view,
            datapath,
            ns: 0,
            egress: false,
            mark: 0,
            sent: Vec::new(),
            departure_ns: 0,
            is_challenged: false,
            has_bypassed: false,
            lease: !Port::FLAGS,
            bans: Vec::new(),
        }
    }

    /// Changes fields of a rule, live. Only the kernel has changes.
    pub fn set(&mut self, name: &str, fields: serde_json::Value) {
        let patch = serde_json::from_value(fields).unwrap();
        let (policy, _) = self.view.policy.set(name, &patch, &Default::default()).unwrap();
        self.view = enforce(self.datapath.as_mut().unwrap(), policy, self.ns);
    }

    /// Gives the programs just these features. Otherwise they keep those of earlier tests too.
    pub fn fit(&mut self, features: Features) {
        self.datapath.iter_mut().for_each(|it| _ = it.programs.fit(features).unwrap());
    }

    /// Gives the test clock ticks of this length. With none, even a batch has the exact time.
    pub fn set_tick(&mut self, ns: u64) {
        set_tick(&mut self.datapath.as_mut().unwrap().programs, ns);
    }

    pub fn flows(&self) -> serde_json::Value {
        serde_json::json!(Flows::read(&self.view, 100, None, self.ns * TICKS_PER_NS).unwrap())
    }

    pub fn bypass_table(&self) -> &BypassTable {
        &self.datapath.as_ref().unwrap().bypasses.table[0]
    }

    /// Gives `None` if the bypass leaves the frame to the stack. The loopback stands for both ports.
    fn bypass(&mut self, frame: &[u8]) -> Option<bool> {
        const XDP_REDIRECT: u32 = 4;
        let port = &self.bypass_table().ports[0];
        port.route.set(Port::route(INTERFACE, INTERFACE));
        port.lease.set(self.lease | Port::LIMITS | (Port::EGRESS * u64::from(self.egress)));
        let programs = &mut self.datapath.as_mut().unwrap().programs;
        set_clock(programs, self.ns);
        let options = run_on(frame, &mut self.sent);
        let verdict = programs.bypass().unwrap().test_run(options).unwrap().return_value;
        (self.has_bypassed, self.is_challenged) = (verdict == XDP_REDIRECT, verdict == XDP_TX);
        self.departure_ns = 0;
        (verdict != XDP_PASS).then_some(self.has_bypassed)
    }

    pub fn passes(&mut self, frame: &[u8]) -> bool {
        const MARK_OFFSET: usize = 8;
        const TSTAMP_OFFSET: usize = 152;
        const TC_ACT_REDIRECT: u32 = 7;
        const TC_ACT_UNSPEC: u32 = -1i32 as u32;
        if self.engine == Engine::Bypass
            && let Some(passes) = self.bypass(frame)
        {
            return passes;
        }
        let Some(Datapath { programs, .. }) = &mut self.datapath else {
            let machine = InProcess::replay(&self.view, 1);
            self.bans
                .iter()
                .for_each(|(prefix, ban)| _ = machine.add_ban(prefix, bytemuck::cast(*ban)));
            machine.now.set(self.ns * TICKS_PER_NS);
            let envelope = Envelope {
                len: frame.len() as u32,
                interface: INTERFACE,
                egress: self.egress,
                ..Envelope::default()
            };
            let (mut packet, metadata) = machine.parse(frame, &envelope);
            let ruling = machine.decide(&mut packet, &mut Metadata { mark: self.mark, ..metadata });
            (self.sent, self.departure_ns) = (frame.into(), ruling.departure / TICKS_PER_NS);
            self.bans = machine.bans();
            packet.edit(&mut self.sent[..], ruling.edits);
            self.is_challenged = ruling.disposition == Disposition::Challenge
                && packet.challenge(&mut self.sent[..], ruling.challenge).is_some();
            return ruling.passes();
        };
        set_clock(programs, self.ns);
        let options = run_on(frame, &mut self.sent);
        if self.engine == Engine::Xdp && !self.egress {
            let verdict = programs.xdp().unwrap().test_run(options).unwrap().return_value;
            self.is_challenged = verdict == XDP_TX;
            return verdict == XDP_PASS;
        }
        let (mut given, mut context) = ([0; MARK_OFFSET + 4], [0; 256]);
        given[MARK_OFFSET..].copy_from_slice(&self.mark.to_ne_bytes());
        let options =
            TestRunOptions { ctx_in: Some(&given), ctx_out: Some(&mut context), ..options };
        let verdict = programs
            .tc(Direction::from_bit(self.egress.into()), false)
            .unwrap()
            .test_run(options)
            .unwrap()
            .return_value;
        self.departure_ns = u64::from_ne_bytes(*context[TSTAMP_OFFSET..].first_chunk().unwrap());
        self.is_challenged = verdict == TC_ACT_REDIRECT;
        verdict == TC_ACT_UNSPEC
    }

    /// Offers a frame so many times, `gap_ns` apart, and gives how many passed.
    pub fn offer(&mut self, frame: &Frame, times: u64, gap_ns: u64) -> u64 {
        let (bytes, mut passed) = (frame.bytes(), 0);
        for _ in 0..times {
            passed += u64::from(self.passes(&bytes));
            self.ns += gap_ns;
        }
        passed
    }

    pub fn stats(&self) -> Stats {
        Stats::of(&self.view, |_| true, self.ns * TICKS_PER_NS)
    }

    pub fn counters(&self, name: &str) -> Counters {
        Stats::read(&self.view, Some(name), 0).unwrap().rules.remove(0).total
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        SPARE.lock().unwrap().extend(self.datapath.take());
    }
}
