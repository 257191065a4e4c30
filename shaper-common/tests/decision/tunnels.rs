//! Rules see the packets inside tunnels.

use serde_json::json;
use shaper_engine::report::flows::Flows;
use shaper_lab::frame::{Frame, Tunnel};
use shaper_policy::fixtures::policy_on;

use super::rig::{Engine, Rig};

on_every_engine!(kernel, bypass:
    each_family_is_found_inside_each,
    what_cannot_be_read_keeps_its_id,
    arp_passes_a_full_network,
    each_tenant_has_a_bucket,
    only_the_named_tunnels_are_opened,
    a_mark_goes_into_the_outer_header,
    fragments_stay_with_their_tenant,
);

const ALL: &str = "['vxlan', 'geneve', 'gre', 'ipip', 'gtp']";

/// The fields of the rules are parted by semicolons.
fn rig(engine: Engine, tunnels: &str, rules: &[(&str, &str)]) -> Rig {
    let rule = |(name, fields): &(&str, &str)| {
        format!("[[rule]]\nname = '{name}'\n{}\n", fields.replace(';', "\n"))
    };
    let sections =
        format!("[daemon]\nmax_flows = 16384\n{}", String::from_iter(rules.iter().map(rule)));
    Rig::with(engine, policy_on(&format!("tunnels = {tunnels}"), &sections))
}

fn outers() -> [Frame; 3] {
    let v4 = Frame::between("198.51.100.1", "198.51.100.2");
    let v6 = Frame { options: 2, ..Frame::between("2001:db8:f::1", "2001:db8:f::2") };
    [v4.clone(), v6, Frame { options: 3, tags: vec![7], ..v4 }]
}

fn each_family_is_found_inside_each(engine: Engine) {
    let inner = "src = ['192.0.2.1', '2001:db8::1']; dport = 5000; action = 'drop'";
    let mut rig = rig(engine, ALL, &[("id", &format!("vni = 70000; {inner}")), ("no id", inner)]);
    let mut bytes = [0; 2];
    for (tunnel, outer) in Tunnel::ALL.into_iter().flat_map(|it| outers().map(|outer| (it, outer)))
    {
        for inner in [Frame::default(), Frame { options: 1, tags: vec![9], ..Frame::v6() }] {
            let frame = tunnel.wrap(70_000, &outer, &inner);
            assert!(!rig.passes(&frame), "{tunnel:?} {outer:?} {inner:?}");
            bytes[usize::from(!tunnel.has_id())] += frame.len() as u64;
            assert!(rig.passes(&tunnel.wrap(70_000, &outer, &inner.to_port(5001))));
        }
    }
    assert_eq!(["id", "no id"].map(|rule| rig.counters(rule).dropped.bytes), bytes);
}

fn what_cannot_be_read_keeps_its_id(engine: Engine) {
    let rules = [
        ("tenant", "vni = 1; action = 'pass'"),
        ("outer", "src = '198.51.100.1'; action = 'drop'"),
    ];
    let (mut rig, [outer, ..], inner) =
        (rig(engine, ALL, &rules), outers(), Frame::default().sized(0));
    let header = outer.transport_offset() + 8;
    for (tunnel, end_of_id) in
        [(Tunnel::Vxlan, 8), (Tunnel::Geneve(63), 8), (Tunnel::GreTap, 4), (Tunnel::Gtp(1), 8)]
    {
        let whole = tunnel.wrap(1, &outer, &inner);
        for len in outer.transport_offset()..=whole.len() {
            let mut frame = whole[..len].to_vec();
            frame[16..18].copy_from_slice(&(len as u16 - 14).to_be_bytes());
            assert_eq!(rig.passes(&frame), len >= header + end_of_id, "{tunnel:?} cut to {len}");
        }
    }
    // ARP, a bad IP header, an extension of no length; no id, another version, an echo request.
    for (tunnel, offset, byte, has_id) in [
        (Tunnel::Vxlan, header + 8 + 13, 0x06, true),
        (Tunnel::Vxlan, header + 8 + 14, 0x42, true),
        (Tunnel::Gtp(1), header + 12, 0, true),
        (Tunnel::Vxlan, header, 0, false),
        (Tunnel::Geneve(0), header, 0x40, false),
        (Tunnel::Gtp(0), header + 1, 1, false),
    ] {
        let mut frame = tunnel.wrap(1, &outer, &inner);
        frame[offset] = byte;
        assert_eq!(rig.passes(&frame), has_id, "{tunnel:?} with {byte} at {offset}");
    }
    assert_eq!(rig.stats().exempt.packets, 0);
}

fn arp_passes_a_full_network(engine: Engine) {
    let mut rig = rig(engine, ALL, &[("a", "vni = 1; per = 'vni'; rate = '1/hour'; capacity = 1")]);
    let mut passed = |len| {
        let mut inner = Frame::default().sized(len).bytes();
        inner[13] = 0x06;
        let frame = Tunnel::Vxlan.wrap_bytes(1, &outers()[0], &inner, 14);
        (0..30).filter(|_| rig.passes(&frame)).count()
    };
    assert_eq!([passed(1000), passed(60)], [1, 20]);
}

fn each_tenant_has_a_bucket(engine: Engine) {
    let mut rig =
        rig(engine, ALL, &[("a", "per = ['vni', 'src', 'vlan']; rate = '1pps'; capacity = 3")]);
    let [.., outer] = outers();
    let tenants =
        [(Tunnel::Vxlan, 0), (Tunnel::Gtp(1), u32::MAX), (Tunnel::GreTap, 1), (Tunnel::Ipip, 0)];
    for ((tunnel, id), times) in tenants.into_iter().zip([40, 30, 20, 10]) {
        let frame = tunnel.wrap(id, &outer, &Frame { tags: vec![9], ..Frame::default() });
        assert_eq!((0..times).filter(|_| rig.passes(&frame)).count(), 3, "{tunnel:?}");
    }
    let flows = Flows::read(&rig.view, 10, None, 0).unwrap().flows;
    let key = |vni: u32| json!({"src": "192.0.2.1", "vlan": 7, "vni": vni});
    assert_eq!(
        Vec::from_iter(flows.iter().map(|flow| json!(flow.key))),
        [key(0), key(u32::MAX), key(1), json!({"src": "192.0.2.1", "vlan": 7})]
    );
}

fn only_the_named_tunnels_are_opened(engine: Engine) {
    let [outer, ..] = outers();
    let frames = [Tunnel::Vxlan, Tunnel::Geneve(0), Tunnel::Gre]
        .map(|it| it.wrap(1, &outer, &Frame::default()));
    let mut elsewhere = frames[0].clone();
    elsewhere[36..38].copy_from_slice(&8472u16.to_be_bytes());
    for (tunnels, opened) in [
        ("[]", [false; 4]),
        ("'vxlan'", [true, false, false, false]),
        ("['vxlan:8472', 'gre']", [false, false, true, true]),
    ] {
        let mut rig = rig(engine, tunnels, &[("a", "dport = 5000; action = 'drop'")]);
        let dropped = frames.iter().chain([&elsewhere]).map(|frame| !rig.passes(frame));
        assert_eq!(Vec::from_iter(dropped), opened, "{tunnels}");
    }
}

fn a_mark_goes_into_the_outer_header(engine: Engine) {
    let mut rig = rig(engine, ALL, &[("a", "rate = '100pps'; capacity = 50; ecn = true")]);
    let [outer, inner] = [outers()[0].clone(), Frame::v6()].map(|it| Frame { ecn: 2, ..it });
    let (frame, mut marked) = (Tunnel::Vxlan.wrap(1, &outer, &inner), 0);
    for _ in 0..400 {
        rig.ns += 5_000_000;
        if rig.passes(&frame) {
            assert_eq!(rig.sent[34..], frame[34..]);
            marked += u64::from(rig.sent[15] & 3 == 3);
        }
    }
    assert!(marked > 0 && marked == rig.counters("a").marked.packets, "{marked}");
}

fn fragments_stay_with_their_tenant(engine: Engine) {
    let mut rig =
        rig(engine, ALL, &[("a", "dport = 5000; per = 'vni'; rate = '1pps'; capacity = 1")]);
    let [outer, ..] = outers();
    let mut passes = |id, later_fragment| {
        let mut frame =
            Tunnel::Vxlan.wrap(id, &outer, &Frame { later_fragment, ..Frame::default() });
        frame[50 + 20] |= 0x20;
        rig.passes(&frame)
    };
    let firsts = [passes(1, false), passes(1, false), passes(2, false)];
    assert_eq!((firsts, [passes(1, true), passes(2, true)]), ([true, false, true], [false, true]));
    assert_eq!(rig.stats().unmatched.packets, 0);
}
