//! Cgroups and units.

use std::{
    fs,
    io::Write,
    net::{TcpListener, TcpStream},
    path::PathBuf,
    time::Instant,
};

use nix::{
    mount::{MsFlags, mount},
    sys::signal::SIGUSR2,
};
use serde_json::json;
use shaper_lab::{
    frame::Frame,
    net::Pair,
    shaper::Shaper,
    traffic::{Udp, Wire},
    wait_until,
};

use crate::{TEN_PACKETS, started};

const ROOT: &str = "/sys/fs/cgroup";

/// It goes when this is dropped.
struct Cgroup(PathBuf);

impl Cgroup {
    fn create(path: &str) -> Self {
        assert!(fs::exists("/run/result").unwrap(), "this test changes its host: run it in the VM");
        if !fs::exists(format!("{ROOT}/cgroup.procs")).unwrap() {
            mount(Some("cgroup"), ROOT, Some("cgroup2"), MsFlags::empty(), None::<&str>).unwrap();
        }
        let folder = PathBuf::from(format!("{ROOT}{path}"));
        fs::create_dir(&folder).unwrap();
        Self(folder)
    }

    /// Sockets that `work` opens stay in the cgroup.
    fn within<T>(&self, work: impl FnOnce() -> T) -> T {
        fs::write(self.0.join("cgroup.procs"), "0").unwrap();
        let result = work();
        fs::write(format!("{ROOT}/cgroup.procs"), "0").unwrap();
        result
    }

    fn udp(&self, pair: &Pair, to: &str) -> Udp {
        self.within(|| Udp::new(&pair.sender, &pair.receiver, to))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        fs::write(format!("{ROOT}/cgroup.procs"), "0").ok();
        // A thread that has been joined takes a moment more to leave.
        wait_until("the cgroup is gone", || {
            fs::remove_dir(&self.0).is_ok() || std::thread::panicking()
        });
    }
}

/// Sends until the daemon has seen a new cgroup.
fn probe(shaper: &Shaper, rule: &str, udp: &Udp) {
    let before = shaper.verdicts(rule);
    wait_until("the rule takes the packets", || {
        udp.send(0, 100);
        shaper.verdicts(rule) != before
    });
}

#[test]
#[ignore = "needs a VM"]
fn a_unit_is_delayed_when_it_starts_later_and_when_it_restarts() {
    let (pair, _slice) = (Pair::create(), Cgroup::create("/system.slice"));
    let shaper = started(&pair.sender, "eth0 --direction egress --proto udp --rate 1gbit");
    shaper.ok("add backup --unit restic.service --direction egress --proto udp --action delay --rate 500kbit --capacity 1s --no-early-drop --no-fair");
    assert!(shaper.ok("status").contains("waits for restic.service"));
    for _ in 0..2 {
        let unit = Cgroup::create("/system.slice/restic.service");
        probe(&shaper, "backup", &unit.udp(&pair, "192.0.2.2:4000"));

        let worker = Cgroup::create("/system.slice/restic.service/worker");
        let (udp, start) = (worker.udp(&pair, "192.0.2.2:5000"), Instant::now());
        let [before, _] = shaper.verdicts("backup");
        (0..30).for_each(|number| udp.send(number, 1000));
        udp.expect(30);
        assert!(start.elapsed().as_millis() >= 29 * 16);

        let other = Cgroup::create("/system.slice/restic.service2").udp(&pair, "192.0.2.2:6000");
        other.send(0, 100);
        other.expect(1);
        assert_eq!(shaper.verdicts("backup"), [before + 30, 0]);
    }
    assert!(!shaper.ok("status").contains("waits for"));
    let explain = "explain --src 192.0.2.1 --dst 192.0.2.2 --proto udp --direction egress";
    let rules = ["--unit restic", "--cgroup /system.slice/restic.service/a", "--unit ssh"]
        .map(|whose| shaper.json(&format!("{explain} {whose}"))["rule"].take());
    assert_eq!(rules, ["backup", "backup", "default"]);
}

#[test]
#[ignore = "needs a VM"]
fn what_each_cgroup_receives_has_its_own_limit() {
    let pair = Pair::create();
    let _jobs = Cgroup::create("/jobs");
    let [a, b] = ["/jobs/a", "/jobs/b"].map(Cgroup::create);
    let flags = format!("eth0 --cgroup /jobs --per cgroup {TEN_PACKETS}");
    let mut shaper = started(&pair.receiver, &flags);
    assert_eq!(shaper.json("status")["interfaces"][0]["hook"], "tc");
    let sockets = [a.udp(&pair, "192.0.2.2:5000"), b.udp(&pair, "[2001:db8::2]:5000")];
    let outside = Udp::new(&pair.sender, &pair.receiver, "192.0.2.2:5001");
    for (udp, sent, arrived) in [(&sockets[0], 14, 10), (&sockets[1], 12, 10), (&outside, 12, 12)] {
        (0..sent).for_each(|number| udp.send(number, 100));
        udp.expect(arrived);
    }
    assert_eq!(shaper.settled("default", 26), [20, 6]);
    let flows = shaper.json("flows")["flows"].take();
    assert_eq!(
        [&flows[0]["key"], &flows[1]["key"]],
        [&json!({"cgroup": "/jobs/a"}), &json!({"cgroup": "/jobs/b"})]
    );

    // The bucket goes by the path, and so outlasts both the cgroup and the daemon.
    drop((sockets, a));
    shaper.stop(SIGUSR2);
    let a = Cgroup::create("/jobs/a");
    let udp = a.udp(&pair, "192.0.2.2:5000");
    shaper.start(&flags);
    // All three of its fragments.
    udp.send(0, 4000);
    assert_eq!(shaper.settled("default", 29), [20, 9]);
}

#[test]
#[ignore = "needs a VM"]
fn a_listener_gets_its_connections_and_nothing_that_passes_through() {
    let (pair, web) = (Pair::create(), Cgroup::create("/web"));
    pair.receiver.ip("link add out up type dummy; address add 198.51.100.1/24 dev out");
    pair.receiver.sysctl("net.ipv4.ip_forward", "1");
    let listener = web.within(|| pair.receiver.within(|| TcpListener::bind("[::]:5000").unwrap()));
    let shaper = started(&pair.receiver, "eth0 --cgroup /web --rate 1gbit");

    let (wire, syn) =
        (Wire::open(&pair.sender, "eth0"), Frame { proto: 6, syn: true, ..Frame::default() });
    wire.repeat(&Frame { dst: "198.51.100.2".parse().unwrap(), ..syn.clone() }, 1);
    wire.send(&[&[2, 0, 0, 0, 0, 9], &syn.bytes()[6..]].concat());
    wire.repeat(&syn, 1);
    assert_eq!(shaper.settled("default", 1), [1, 0]);

    let mut stream = pair.sender.within(|| TcpStream::connect("192.0.2.2:5000").unwrap());
    let _accepted = listener.accept().unwrap();
    stream.write_all(&[0; 10_000]).unwrap();
    wait_until("the data is counted", || {
        shaper.rule("default")["passed"]["bytes"].as_u64() > Some(10_000)
    });
}
