//! `shaper flowspec` under the real ExaBGP, with BIRD as the provider.

use std::fs::{self, File};

use shaper_lab::{
    attack::Kind,
    frame::{Frame, TCP},
    net::{Pair, Process},
    wait_until,
};

use super::records::flooding;
use crate::{started, this_version};

const PROVIDER: &str = "router id 192.0.2.1; flow4 table four; flow6 table six; protocol device {}
    protocol bgp { local 192.0.2.1 as 64500; neighbor 192.0.2.2 as 64501; passive;
    flow4 { table four; import all; export none; }; flow6 { table six; import all; export none; }; }";

#[test]
#[ignore = "needs root"]
fn a_real_peer_gets_each_signature_and_loses_it_again() {
    let pair = Pair::create();
    let shaper = started(&pair.receiver, "eth0 --defend");
    let path = |name| shaper.path(name).display().to_string();
    shaper.write("bird.conf", PROVIDER);
    let _bird = Process::spawn(pair.sender.command("bird").args([
        "-f",
        "-c",
        &path("bird.conf"),
        "-s",
        &path("bird"),
    ]));
    wait_until("BIRD listens", || pair.sender.run("ss -Hltn sport = :179").contains("179"));
    // As in the manual, but for the paths and a shorter hold.
    let config = include_str!("../../../../../docs/attacks.md").split("```text").nth(1).unwrap();
    let config = config.split("```").next().unwrap().replace("700mbit", "3kpps --hold 1s");
    shaper.write(
        "exabgp.conf",
        config.replace("/usr/bin/shaper", &format!("{} --run-dir {}", this_version(), path("run"))),
    );
    let log = File::create(shaper.path("exabgp.log")).unwrap();
    let mut exabgp = shaper.tool("exabgp");
    exabgp.envs([("exabgp_daemon_user", "root"), ("exabgp_api_cli", "false")]).arg("exabgp.conf");
    let _exabgp = Process::spawn(exabgp.stdout(log.try_clone().unwrap()).stderr(log));
    let ask = |what| pair.sender.run(&format!("birdc -s {} show {what}", path("bird")));
    let log = || fs::read_to_string(shaper.path("exabgp.log")).unwrap();
    wait_until("the session is up", || ask("protocols").contains("Established"));

    let routes = || ask("route table four table six all");
    let like = |kind: Kind, is_v6, change: fn(Frame) -> Frame| {
        move |it: &mut fastrand::Rng| change(kind.frame(is_v6, it))
    };
    for (frame, route) in [
        (
            like(Kind::Reflected, false, |it| it),
            "dst 192.0.2.2/32; proto 17; dport 5000; sport 123; length 468;",
        ),
        (
            like(Kind::Reflected, true, |it| it.sized(fastrand::usize(500..520))),
            "dst 2001:db8::2/128; next header 17; dport 5000; sport 123; length 486..505;",
        ),
        (
            like(Kind::Forged, false, |it| Frame { proto: TCP, ..it }),
            "proto 6; dport 5000; tcp flags",
        ),
        (
            like(Kind::Forged, true, |it| Frame { proto: 58, sport: 128 << 8, ..it }),
            "next header 58; icmp type 128; length 86;",
        ),
        (
            like(Kind::Forged, false, |it| Frame { later_fragment: true, ..it }),
            "proto 17; length 86; fragment",
        ),
    ] {
        flooding(&pair, frame, || {
            wait_until("the provider has the route", || {
                assert!(!log().contains("refused"), "{}", log());
                routes().contains(route)
            });
            // The action is a rate of zero.
            assert!(routes().contains("(generic, 0x80060000, 0x0)"), "{}", routes());
        });
        wait_until("the route is withdrawn", || !routes().contains("dst "));
    }

    // Its players look just like this flood.
    let player = pair.udp_from("198.51.100.7", "192.0.2.2:5000");
    player.to.send_to(b"welcome", player.from.local_addr().unwrap()).unwrap();
    (0..1000).for_each(|number| player.send(number, 100));
    flooding(&pair, like(Kind::Forged, false, |it| it), || {
        wait_until("it says why not", || log().contains("covers most of the proven traffic"));
        assert!(!routes().contains("dst "));
    });
}
