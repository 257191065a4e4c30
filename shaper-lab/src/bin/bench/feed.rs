//! Makes frames arrive as they do from a card: as XDP frames, with no socket buffer.
//!
//! ```text
//! wire ── in0 ═ out0 ── XDP redirect ── eth0 ═ the subject
//! ```
//!
//! A veth that is sent a socket buffer has to copy it for XDP. Here that happens on the way, so it is
//! the same for every subject. Unlike a busy card's, the frames come one at a time.

use aya::{
    maps::{Array, PerCpuArray},
    programs::{SchedClassifier, TcAttachType, XdpMode},
};
use nix::net::if_::if_nametoindex;
use shaper_lab::{net::Namespace, traffic::Wire};

use crate::{Bench, harness::Harness};

pub struct Feed<'a> {
    host: &'a Namespace,
    /// One for each CPU.
    pub wires: Vec<Wire>,
    _programs: Harness,
}

impl<'a> Feed<'a> {
    /// What is sent leaves `host` by its `eth0`.
    pub fn new(bench: &Bench, host: &'a Namespace, cpus: usize) -> Self {
        let mut programs = Harness::new(bench);
        let wires = (0..cpus).map(|cpu| {
            let [start, end] = ["in", "out"].map(|it| format!("{it}{cpu}"));
            host.ip(&format!(
                "link add {start} type veth peer name {end};
                 link set {start} addrgenmode none; link set {end} addrgenmode none;
                 link set {start} up; link set {end} up"
            ));
            programs.redirect(host, &end, "eth0");
            Wire::open(host, &start)
        });
        Self { host, wires: wires.collect(), _programs: programs }
    }
}

impl Drop for Feed<'_> {
    fn drop(&mut self) {
        (0..self.wires.len()).for_each(|cpu| self.host.ip(&format!("link delete in{cpu}")));
    }
}

impl Harness {
    pub fn attach(&mut self, host: &Namespace, device: &str, name: &str) {
        let program = self.program(name);
        host.within(|| program.attach(device, XdpMode::Driver).unwrap());
    }

    /// Gives `eth0` a program that does nothing.
    pub fn attach_at_tc(&mut self, host: &Namespace) {
        let program: &mut SchedClassifier =
            self.object.program_mut("empty_at_tc").unwrap().try_into().unwrap();
        program.load().unwrap();
        host.within(|| program.attach("eth0", TcAttachType::Ingress).unwrap());
    }

    pub fn redirect(&mut self, host: &Namespace, from: &str, to: &str) {
        let [arrival, target] = host.within(|| [from, to].map(|it| if_nametoindex(it).unwrap()));
        Array::<_, u32>::try_from(self.map("TARGETS")).unwrap().set(arrival, target, 0).unwrap();
        self.attach(host, from, "redirect");
    }

    /// The frames that the program `sink` has dropped.
    pub fn sunk(&mut self) -> u64 {
        let counters = PerCpuArray::<_, [u64; 3]>::try_from(self.map("COUNTERS")).unwrap();
        counters.get(&0, 0).unwrap().iter().map(|[packets, ..]| packets).sum()
    }
}
