//! A bypass between two veths. `stock::bypass` has real drivers, and `delay`.

mod obstacles;

use std::{net::IpAddr, time::Duration};

use nix::sys::signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM, SIGUSR2};
use shaper_lab::{
    flood::flood_during,
    frame::Frame,
    inline::{BOX_MAC, Inline},
    net::Namespace,
    shaper::Shaper,
    traffic::{Listener, Udp, Wire, pin_to_cpu},
    transfer::Connection,
    wait_until,
};

use crate::{TEN_PACKETS, fingerprint, shaper};

const PASS_ALL: &str = "[[rule]]\nname = 'all'\ndirection = 'both'\nper = 'all'\nrate = '1Gpps'";

fn bypassing<'a>(inline: &'a Inline, sections: &str) -> Shaper<'a> {
    let mut shaper = shaper(&inline.middle);
    shaper.start_with(&format!("bypass = true\n{sections}"));
    shaper.wait_for_bypass();
    shaper
}

/// One each way. Their hosts know each other by now.
fn streams(Inline { inside, outside, .. }: &Inline) -> [Udp; 2] {
    inside.run("ping -c1 -W30 192.0.2.2");
    [Udp::new(inside, outside, "192.0.2.2:0"), Udp::new(outside, inside, "192.0.2.1:0")]
}

/// Sends ten packets each way, and gives how many frames have bypassed the bridge meanwhile.
#[track_caller]
fn exchange(shaper: &Shaper, streams: &[Udp; 2]) -> u64 {
    let [before, _] = shaper.bypassed();
    for udp in streams {
        (0..10).for_each(|number| udp.send(number, 101));
        assert_eq!(udp.expect(10), Vec::from_iter(0..10));
    }
    shaper.bypassed()[0] - before
}

#[test]
#[ignore = "needs root"]
fn both_directions_are_limited_and_the_stack_sees_no_frame() {
    let inline = Inline::create();
    let (streams, before) = (streams(&inline), fingerprint(&inline.middle));
    let mut shaper = shaper(&inline.middle);
    shaper.start(&format!("eth0 --bypass --direction both {TEN_PACKETS}"));
    shaper.wait_for_bypass();
    let taps = ["eth0", "eth1"].map(|port| Listener::open(&inline.middle, port));
    for udp in &streams {
        (0..50).for_each(|number| udp.send(number, 100));
        assert_eq!(udp.expect(10), Vec::from_iter(0..10));
    }
    assert_eq!(shaper.settled("default", 100), [20, 80]);
    assert!(taps.iter().flat_map(Listener::frames).all(|frame| frame.len() != 100));
    assert!(shaper.ok("status").contains("eth0: the bypass forwards to and from eth1"));
    assert!(shaper.ok("doctor").contains("the bypass forwards to and from eth1"));
    shaper.stop(SIGTERM);
    assert_eq!(fingerprint(&inline.middle), before);
}

#[test]
#[ignore = "needs root"]
fn it_is_a_wire() {
    let inline @ Inline { inside, middle, outside } = &Inline::create();
    [inside, outside, middle].iter().for_each(|host| host.ip("link set eth0 mtu 9000"));
    middle.ip("link set eth1 mtu 9000");
    let shaper = bypassing(inline, PASS_ALL);
    let plain = Frame::default().bytes();
    let with_type = |kind: &[u8]| [&plain[..12], kind, &plain[14..]].concat();
    let frames = [
        Frame { tags: vec![7], ..Frame::default() }.bytes(),
        Frame { tags: vec![0xe007, 9], pppoe: true, ..Frame::v6() }.bytes(),
        with_type(&[0x88, 0x47, 0, 1, 1, 64]),
        with_type(&[0x88, 0xb5]),
        Frame::default().sized(9014).bytes(),
    ];
    for (from, to) in [(inside, outside), (outside, inside)] {
        let (wire, listener) = (Wire::open(from, "eth0"), Listener::open(to, "eth0"));
        for mut frame in frames.clone() {
            // No host answers this one.
            frame[5] = 0x77;
            let [before, _] = shaper.bypassed();
            wire.send(&frame);
            wait_until("the frame arrives as it was", || listener.frames().contains(&frame));
            assert_eq!(shaper.bypassed(), [before + 1, 0]);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn the_bridge_keeps_what_is_its_own() {
    let inline @ Inline { inside, middle, outside } = &Inline::create();
    let shaper = bypassing(inline, PASS_ALL);
    // A macvlan in another namespace, of which no event tells.
    let guest = Namespace::create();
    middle.ip(&format!("link add link br0 name eth0 netns {} type macvlan", guest.name));
    guest.ip("address add 192.0.2.4/24 dev eth0; link set eth0 up");
    for host in [inside, outside] {
        for address in ["192.0.2.3", "2001:db8::3", "192.0.2.4"] {
            host.run(&format!("ping -c1 -i0.2 -w30 {address}"));
        }
    }

    let to = |mac: [u8; 6]| [&mac[..], &Frame::default().bytes()[6..]].concat();
    let [broadcast, lldp, own] = [[0xff; 6], [1, 0x80, 0xc2, 0, 0, 0x0e], BOX_MAC].map(to);
    let mut from_nobody = Frame::default().bytes();
    from_nobody[6..12].fill(0);
    let (wire, listener) = (Wire::open(inside, "eth0"), Listener::open(outside, "eth0"));
    let mut arrived = Vec::new();
    [&lldp, &own, &from_nobody, &broadcast].iter().for_each(|frame| wire.send(frame));
    wait_until("the broadcast arrives", || {
        arrived.extend(listener.frames());
        arrived.contains(&broadcast)
    });
    assert!([lldp, own, from_nobody].iter().all(|frame| !arrived.contains(frame)));
    assert_eq!(shaper.bypass()["active"], true);
}

/// The hosts leave their checksums to a card, as any on a veth does.
#[test]
#[ignore = "needs root"]
fn a_subscribers_tcp_is_clamped_and_measured_and_its_flows_are_shown() {
    let inline = Inline::create();
    let mut shaper = shaper(&inline.middle);
    shaper.write(
        "plans.csv",
        "name,addresses,download,upload\nann,192.0.2.1 2001:db8::1,20mbit,20mbit",
    );
    shaper.start_with("bypass = true\n[[subscribers]]\nfile = 'plans.csv'");
    shaper.wait_for_bypass();
    for ends in [["192.0.2.1", "192.0.2.2"], ["2001:db8::1", "2001:db8::2"]] {
        let [client, server] = ends.map(|it| it.parse::<IpAddr>().unwrap());
        let [before, _] = shaper.bypassed();
        let download =
            Connection::open((&inline.inside, client), (&inline.outside, server)).download();
        wait_until("the download is under way", || download.received() > 2_000_000);
        assert!(shaper.bypassed()[0] - before > 1000);
        wait_until("`show` has its flow and its round trip", || {
            let shown = shaper.json("show ann");
            let is_measured = shown["rtt"]["near"]["samples"].as_u64() > Some(0);
            is_measured && shown["sampled_flows"].to_string().contains(ends[0])
        });
        download.assert_intact();
    }
    assert!(shaper.rule("ann")["clamped"]["packets"].as_u64().unwrap() > 1000);
}

#[test]
#[ignore = "needs root"]
fn a_ban_holds_and_a_direction_with_no_rule_counts_nothing() {
    let inline = Inline::create();
    let streams @ [out, back] = &streams(&inline);
    let shaper = bypassing(&inline, "[[rule]]\nname = 'in'\nproto = 'udp'\nrate = '1Gpps'");
    let unmatched = shaper.json("stats")["unmatched"].clone();
    assert!(exchange(&shaper, streams) >= 20);
    assert_eq!((shaper.verdicts("in"), &shaper.json("stats")["unmatched"]), ([10, 0], &unmatched));
    shaper.ok("ban 192.0.2.1 --force");
    out.send(1, 100);
    back.send(2, 100);
    back.expect(1);
    wait_until("the ban has dropped it", || shaper.json("stats")["banned"]["packets"] == 1);
    assert!(out.received().is_empty());
}

/// Some of it is sent while a veth turns XDP on or off, and may be lost then.
#[test]
#[ignore = "needs root"]
fn no_switch_crash_or_stop_cuts_the_link_or_lifts_a_limit() {
    let inline = Inline::create();
    let streams = streams(&inline);
    let rules = format!(
        "[[rule]]\nname = 'no'\ndirection = 'both'\ndport = 9\naction = 'drop'\n{PASS_ALL}"
    );
    let mut shaper = bypassing(&inline, &rules);
    let denied = [
        Udp::new(&inline.inside, &inline.outside, "192.0.2.2:9"),
        Udp::new(&inline.outside, &inline.inside, "192.0.2.1:9"),
    ];
    let crosses = || streams.iter().for_each(|udp| _ = (udp.send(0, 100), udp.expect(1)));
    flood_during(
        2000.0,
        || denied.iter().for_each(|udp| udp.send(0, 100)),
        || {
            for hook in ["tc", "xdp", "xdp-generic"] {
                for is_on in [false, true] {
                    shaper.write_policy(&format!("hook = '{hook}'\nbypass = {is_on}\n{rules}"));
                    shaper.ok("apply policy.toml");
                    assert_eq!(shaper.bypass()["active"] == true, is_on);
                    crosses();
                }
            }
            // A change that fails late has already swapped the programs.
            shaper.write_policy(&format!("hook = 'xdp'\n{rules}"));
            shaper.ok("apply policy.toml");
            shaper.write_policy(&format!("bypass = true{}\n{rules}", crate::CANNOT_ATTACH));
            shaper.fails("apply policy.toml", 1, &["lo"]);
            shaper.write_policy(&format!("bypass = true\n{rules}"));
            shaper.ok("apply policy.toml");
            for signal in [SIGKILL, SIGUSR2] {
                shaper.stop(signal);
                crosses();
                shaper.start("--config policy.toml");
                shaper.wait_for_bypass();
                assert!(exchange(&shaper, &streams) >= 20);
            }
        },
    );
    assert!(denied.iter().all(|udp| udp.received().is_empty()));
    shaper.stop(SIGKILL);
    shaper.ok("detach");
    crosses();
    assert!(!inline.middle.run("ip link show").contains("xdp"));
}

#[test]
#[ignore = "needs root"]
fn the_bridge_takes_over_from_a_daemon_that_hangs() {
    let inline = Inline::create();
    let (streams, shaper) = (streams(&inline), bypassing(&inline, PASS_ALL));
    let tap = Listener::open(&inline.middle, "eth0");
    shaper.daemon.as_ref().unwrap().signal(SIGSTOP);
    wait_until("a frame takes the bridge", || {
        streams[0].send(0, 123);
        streams[0].expect(1);
        std::thread::sleep(Duration::from_millis(100));
        tap.frames().iter().any(|frame| frame.len() == 123)
    });
    shaper.daemon.as_ref().unwrap().signal(SIGCONT);
    wait_until("the bypass is back", || exchange(&shaper, &streams) >= 20);
}

/// The daemon rewrites the table that both CPUs read, whenever the box gets another MAC address.
#[test]
#[ignore = "needs root"]
fn each_frame_is_charged_once_while_the_bypass_goes_on_and_off() {
    let inline = Inline::create();
    let streams = streams(&inline);
    let shaper = bypassing(&inline, &format!("{PASS_ALL}\nproto = 'udp'"));
    let mut sent = [0, 0];
    let [out, back] = [0, 1].map(|cpu| (cpu, &streams[cpu]));
    let send = |(cpu, udp): (usize, &Udp), sent: &mut u64| {
        pin_to_cpu(cpu);
        udp.send(*sent, 100);
        *sent += 1;
    };
    let [sent_out, sent_back] = &mut sent;
    flood_during(
        5000.0,
        || send(out, sent_out),
        || {
            flood_during(
                5000.0,
                || send(back, sent_back),
                || {
                    for round in 0..20 {
                        inline
                            .middle
                            .ip(&format!("link set br0 address 02:00:00:00:01:{round:02}"));
                        inline.middle.run("bridge link set dev eth1 hairpin on");
                        wait_until("the bypass is off", || shaper.bypass()["active"] == false);
                        inline.middle.run("bridge link set dev eth1 hairpin off");
                        shaper.wait_for_bypass();
                    }
                },
            );
        },
    );
    for (udp, sent) in streams.iter().zip(sent) {
        assert!(udp.expect(sent).is_sorted());
    }
    assert_eq!(shaper.settled("all", sent[0] + sent[1])[1], 0);
    assert!((1..sent[0] + sent[1]).contains(&shaper.bypassed()[0]));
}

#[test]
#[ignore = "needs root"]
fn frames_that_a_veth_cannot_send_are_counted() {
    let inline = Inline::create();
    let shaper = bypassing(&inline, PASS_ALL);
    // A peer drops what is too long for it.
    inline.outside.ip("link set eth0 mtu 600");
    Wire::open(&inline.inside, "eth0").repeat(&Frame::default().sized(1400), 7);
    wait_until("the loss is counted", || shaper.bypassed() == [7, 7]);
    assert!(shaper.ok("status").contains("7 frames forwarded, 7 of them lost"));
}
