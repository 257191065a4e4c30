//! Frames meet the rules that they should.

use serde_json::json;
use shaper_engine::report::flows::Flows;
use shaper_lab::frame::{Frame, Segment};
use shaper_policy::fixtures::policy_with;

use super::rig::{Engine, Rig};

on_every_engine!(kernel:
    both_families_share_one_budget,
    ports_are_never_invented,
    the_link_needs_no_permission,
    garbage_meets_the_catch_all,
    keys_follow_the_scope,
    subscribers_have_a_bucket_each_way,
    lists_and_interfaces,
    flags_types_lengths_and_ttls,
    the_first_of_thousands_of_rules_matches,
);

fn both_families_share_one_budget(engine: Engine) {
    let mut rig = Rig::rule(engine, "per = 'all'; rate = '1pps'; capacity = 10");
    assert_eq!([Frame::default(), Frame::v6()].map(|frame| rig.offer(&frame, 7, 0)), [7, 3]);
}

fn ports_are_never_invented(engine: Engine) {
    let mut rig = Rig::new(
        engine,
        "[[rule]]\nname = 'port'\ndport = 5000\naction = 'pass'
         [[rule]]\nname = 'address'\ndst = ['192.0.2.2', '2001:db8::2']\naction = 'drop'",
    );
    for base in [Frame::default(), Frame::v6()] {
        assert!(rig.passes(&Frame { options: 8, ..base.clone() }.bytes()));
        assert!(!rig.passes(&Frame { later_fragment: true, ..base.clone() }.bytes()));
        for proto in [132, 47, 50] {
            assert!(!rig.passes(&Frame { proto, ..base.clone() }.bytes()));
        }
    }
    assert!(rig.passes(&Frame { options: 20, ..Frame::v6() }.bytes()));
    assert_eq!(rig.counters("address").reasons["denied"], 8);
}

fn the_link_needs_no_permission(engine: Engine) {
    let mut rig = Rig::rule(engine, "action = 'drop'");
    let mut arp = Frame::default().bytes();
    arp[12..14].copy_from_slice(&[0x08, 0x06]);
    assert!(rig.passes(&arp));
    for (kind, hop_limit, passes) in
        [(133, 255, true), (137, 255, true), (135, 254, false), (128, 255, false)]
    {
        let mut icmp =
            Frame { proto: 58, sport: kind << 8, ..Frame::between("fe80::1", "ff02::1") }.bytes();
        icmp[21] = hop_limit;
        assert_eq!(rig.passes(&icmp), passes);
    }
    assert_eq!(rig.stats().exempt.packets, 3);
}

fn garbage_meets_the_catch_all(engine: Engine) {
    let mut rig = Rig::rule(engine, "action = 'drop'");
    for (offset, byte) in [(14, 0x55), (14, 0x42), (16, 0xff), (17, 3)] {
        let mut frame = Frame::default().bytes();
        frame[offset] = byte;
        assert!(!rig.passes(&frame));
    }
    assert_eq!(rig.stats().malformed.packets, 4);
}

fn keys_follow_the_scope(engine: Engine) {
    let tagged = Frame { tags: vec![0xe000 | 208, 4], ..Frame::default() };
    for (scope, frame, key) in [
        (
            "",
            Frame::v6(),
            json!({"src": "2001:db8::1", "dst": "2001:db8::2", "sport": 4000, "dport": 5000, "proto": "udp"}),
        ),
        ("per = 'src'; prefix4 = 24", Frame::default(), json!({"src": "192.0.2.0/24"})),
        ("per = 'dst'; prefix6 = 56", Frame::v6(), json!({"dst": "2001:db8::/56"})),
        ("per = ['vlan', 'interface']", tagged, json!({"vlan": 208, "interface": "eth0"})),
        ("per = 'all'", Frame::default(), json!({})),
    ] {
        let mut rig = Rig::rule(engine, &format!("rate = '1pps'; capacity = 4; {scope}"));
        rig.offer(&frame, 3, 0);
        let flows = Flows::read(&rig.view, 10, None, 0).unwrap().flows;
        assert_eq!(
            (flows.len(), json!(flows[0].key), flows[0].level, flows[0].passed.packets),
            (1, key, 0.75, 3)
        );
    }
}

fn subscribers_have_a_bucket_each_way(engine: Engine) {
    let rows = "name,addresses,download,upload\nann,192.0.2.0/28 2001:db8::/48,5pps,3pps\nbob,192.0.2.16,9pps,9pps";
    let sections = "[daemon]\nmax_flows = 16384\n[[subscribers]]\nfile = 'rows'\ncapacity = '1s'\ninterface = 'eth*'";
    let mut rig = Rig::with(engine, policy_with(sections, &[("rows", rows)]));
    let mut passed = |src, dst, egress| {
        rig.egress = egress;
        rig.offer(&Frame::between(src, dst), 4, 0)
    };
    assert_eq!(
        [passed("198.51.100.1", "192.0.2.15", false), passed("2001:db9::", "2001:db8::9", true)],
        [4, 1]
    );
    assert_eq!(
        [passed("192.0.2.0", "198.51.100.1", true), passed("2001:db8::9", "2001:db9::", false)],
        [3, 0]
    );
    assert_eq!(
        [passed("192.0.2.17", "198.51.100.1", false), passed("192.0.2.16", "192.0.2.1", false)],
        [4, 4]
    );
    assert_eq!((rig.stats().unmatched.packets, rig.counters("bob").passed.packets), (4, 4));
}

fn lists_and_interfaces(engine: Engine) {
    let sections = "[daemon]\nmax_flows = 16384
        [[rule]]\nname = 'empty'\nsrc_file = 'empty'\naction = 'drop'
        [[rule]]\nname = 'elsewhere'\ninterface = 'tap*'\naction = 'drop'
        [[rule]]\nname = 'listed'\ninterface = 'eth?'\nsrc_file = 'list'\naction = 'drop'";
    let mut rig = Rig::with(
        engine,
        policy_with(
            sections,
            &[("empty", "# none\n"), ("list", "10.0.0.0/30\r\n10.0.0.9 ; why\n")],
        ),
    );
    let dropped =
        Vec::from_iter((0..12).filter(|number| !rig.passes(&Frame::from_source(*number).bytes())));
    assert_eq!(dropped, [0, 1, 2, 3, 9]);
}

/// Rules of several kinds overlap in random order, so the first match may lie in any column.
fn the_first_of_thousands_of_rules_matches(engine: Engine) {
    const RULES: usize = 4500;
    let random = &mut fastrand::Rng::with_seed(3);
    let rules = Vec::from_iter((0..RULES).map(|_| {
        let (source, port) = (random.u32(..8000), random.u16(1..8000));
        match random.u8(..40) {
            0 => (Some(source..source + 30), Some(port..port + 3000)),
            1..20 => (Some(source..source + 1), None),
            _ => (None, Some(port..port + 2)),
        }
    }));
    let sections = rules.iter().enumerate().map(|(number, (sources, ports))| {
        let addresses =
            sources.clone().map(|it| Vec::from_iter(it.map(|it| Frame::from_source(it).src)));
        let src = addresses.map(|it| format!("src = {}", json!(it))).unwrap_or_default();
        let dport = ports.clone().map(|it| format!("dport = '{}-{}'", it.start, it.end - 1));
        let action = ["pass", "drop"][number % 2];
        format!(
            "[[rule]]\nname = '{number}'\n{src}\n{}\naction = '{action}'\n",
            dport.unwrap_or_default()
        )
    });
    let mut rig = Rig::new(engine, &String::from_iter(sections));
    let mut expected = vec![0; RULES];
    for _ in 0..2000 {
        let (source, port) = (random.u32(..8000), random.u16(1..8000));
        let first = rules.iter().position(|(sources, ports)| {
            sources.as_ref().is_none_or(|it| it.contains(&source))
                && ports.as_ref().is_none_or(|it| it.contains(&port))
        });
        first.into_iter().for_each(|first| expected[first] += 1);
        let passes = rig.passes(&Frame::from_source(source).to_port(port).bytes());
        assert_eq!(passes, first.is_none_or(|first| first % 2 == 0));
    }
    let counted =
        rig.stats().rules.into_iter().map(|it| it.total.passed.packets + it.total.dropped.packets);
    assert_eq!(Vec::from_iter(counted), expected);
}

fn flags_types_lengths_and_ttls(engine: Engine) {
    for (base, icmp, echo, ttl_at) in [(Frame::default(), 1, 8, 22), (Frame::v6(), 58, 128, 21)] {
        let tcp = |flags| base.carrying(&Segment { flags, ..Segment::default() });
        // The type lies where a source port would.
        let icmp = |kind: u16| Frame { proto: icmp, sport: kind << 8, ..base.clone() }.bytes();
        let sized = |len| base.clone().sized(len).bytes();
        let with_ttl = |ttl| {
            let mut bytes = base.bytes();
            bytes[ttl_at] = ttl;
            bytes
        };
        for (condition, taken, left) in [
            ("tcp_flags = 'syn,!ack'", [tcp(0x02), tcp(0xc2)], [tcp(0x12), tcp(0), icmp(2)]),
            ("tcp_flags = '=syn,ack'", [tcp(0x12), tcp(0x12)], [tcp(0x52), tcp(0x02), sized(100)]),
            ("tcp_flags = 'none'", [tcp(0), tcp(0)], [tcp(1), icmp(0), sized(100)]),
            (
                "icmp_type = ['echo-request', 3]",
                [icmp(echo), icmp(3)],
                [icmp(136 - echo), tcp(3), tcp(8)],
            ),
            (
                "length = [100, '482-490']",
                [sized(100), sized(490)],
                [sized(101), sized(481), sized(491)],
            ),
            ("ttl = '0-5'", [with_ttl(0), with_ttl(5)], [with_ttl(6), with_ttl(64), with_ttl(255)]),
        ] {
            let mut rig = Rig::rule(engine, &format!("{condition}; action = 'drop'"));
            // Twice, since the second answer comes from the cache of matches.
            for _ in 0..2 {
                assert_eq!(taken.each_ref().map(|it| rig.passes(it)), [false; 2], "{condition}");
                assert_eq!(left.each_ref().map(|it| rig.passes(it)), [true; 3], "{condition}");
            }
        }
    }
}
