//! Real sockets get their limits, on the real clock.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
    thread,
    time::Duration,
};

use nix::sys::signal::{SIGCONT, SIGSTOP};
use shaper_lab::{
    frame::Frame,
    net::{Namespace, Pair, Process},
    traffic::{Udp, Wire, pace, pin_to_cpu},
};

use crate::{HOOKS, started, started_with};

const TIME: Duration = Duration::from_millis(1500);

#[test]
#[ignore = "needs root"]
fn a_flood_gets_its_limit_and_costs_another_flow_nothing() {
    let ingress = HOOKS.map(|hook| (format!("--hook {hook}"), "192.0.2.2"));
    for (flags, address) in
        ingress.into_iter().chain([("--direction egress".into(), "[2001:db8::2]")])
    {
        let pair = Pair::create();
        let host = if flags.contains("egress") { &pair.sender } else { &pair.receiver };
        let shaper =
            started(host, &format!("eth0 --proto udp --rate 1600kbit --capacity 200kB {flags}"));
        let [flood, polite] = [5000, 5001]
            .map(|port| Udp::new(&pair.sender, &pair.receiver, &format!("{address}:{port}")));
        let sent = pace(2000.0, TIME, |number| {
            flood.send(number, 1000);
            if number % 20 == 0 {
                polite.send(number, 1000);
            }
        });
        let polite_sent = sent.packets.div_ceil(20);
        let [passed, _] = shaper.settled("default", sent.packets + polite_sent);
        polite.expect(polite_sent);
        flood.expect(passed - polite_sent);
        sent.assert_limited(passed - polite_sent, 200.0, 200.0);
    }
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn two_cpus_share_one_bucket() {
    for per in ["all", "src"] {
        let pair = Pair::create();
        let shaper = started(
            &pair.receiver,
            &format!("eth0 --proto udp --per {per} --rate 1000pps --capacity 1s"),
        );
        let flood = |cpu| {
            let (wire, frame) = (Wire::open(&pair.sender, "eth0"), Frame::default().bytes());
            pin_to_cpu(cpu);
            let start = std::time::Instant::now();
            (start, pace(1e6, TIME, |_| wire.send(&frame)))
        };
        let floods = thread::scope(|scope| {
            [0, 1].map(|cpu| scope.spawn(move || flood(cpu))).map(|it| it.join().unwrap())
        });
        let first = floods[0].0.min(floods[1].0);
        let mut sent = floods[0].1;
        sent.packets += floods[1].1.packets;
        sent.at_most =
            floods.iter().map(|(start, sent)| *start + sent.at_most - first).max().unwrap();
        sent.assert_limited(shaper.settled("default", sent.packets)[0], 1000.0, 1000.0);
    }
}

#[test]
#[ignore = "needs root"]
fn a_full_catch_all_does_not_lock_ssh_out() {
    let pair = Pair::create();
    let rules = "[[rule]]\nname = 'ssh'\nproto = 'tcp'\nport = 22\naction = 'pass'
                 [[rule]]\nname = 'all'\ndirection = 'both'\nper = 'all'\nrate = '8bit'\ncapacity = '1kB'";
    let shaper = started_with(&pair.receiver, rules);
    Wire::open(&pair.sender, "eth0").repeat(&Frame::default().sized(1400), 10);
    Wire::open(&pair.receiver, "eth0").repeat(&Frame::default().sized(1400), 10);
    assert!(shaper.verdicts("all")[1] >= 18);
    for host in [&pair.sender, &pair.receiver] {
        host.ip("neighbour flush dev eth0 nud permanent");
    }
    for address in ["192.0.2.2:22", "[2001:db8::2]:22"] {
        let _listener = pair.receiver.within(|| std::net::TcpListener::bind(address).unwrap());
        let connect = || {
            std::net::TcpStream::connect_timeout(&address.parse().unwrap(), Duration::from_secs(30))
        };
        pair.sender.within(connect).unwrap();
    }
}

#[test]
#[ignore = "needs root"]
fn the_demo_checks_itself_and_leaves_nothing() {
    let pair = Pair::create();
    let before = crate::fingerprint(&pair.receiver);
    let output = crate::shaper(&pair.receiver).ok("demo");
    assert!(output.contains("Checked") && output.contains("The clamped download"), "{output}");
    assert_eq!(crate::fingerprint(&pair.receiver), before);

    let is_too_old = output.contains("Linux 6.3 can");
    assert!(is_too_old || output.contains("crossed with no socket buffer"), "{output}");

    let mut add_fq = pair.sender.command("tc");
    let added = add_fq.args(["qdisc", "add", "dev", "eth0", "root", "fq"]).output().unwrap();
    assert_eq!(output.contains("left out"), !added.status.success(), "{output}");
}

#[test]
#[ignore = "needs root"]
fn the_demo_passes_on_a_machine_that_stalls_in_the_flood() {
    let host = Namespace::create();
    let shaper = crate::shaper(&host);
    let mut demo = Process::spawn(shaper.command("demo").stdout(Stdio::piped()));
    let output = BufReader::new(demo.0.stdout.take().unwrap());
    let mut lines = output.lines().map(Result::unwrap).inspect(|line| println!("{line}"));
    // The flood begins in the eighth row of its scene.
    lines.by_ref().filter(|line| line.starts_with("  client")).nth(8).unwrap();
    demo.signal(SIGSTOP);
    // The client's packets of this time are more than the pool holds.
    thread::sleep(Duration::from_millis(2500));
    demo.signal(SIGCONT);
    assert!(lines.last().unwrap().starts_with("Checked"));
    assert!(demo.0.wait().unwrap().success());
}
