//! Rules ban offenders, with no daemon. A rig in the core forgets bans, so `simulate` tests those.

use std::collections::BTreeSet;

use shaper_lab::frame::{Frame, Tunnel};
use shaper_policy::fixtures::policy_on;

use super::{
    rig::{Engine, Rig, SECOND},
    senders::MS,
};

on_both_hooks!(kernel:
    an_offender_is_banned_at_the_last_drop_and_on_time,
    drops_that_are_spread_out_ban_nobody,
    a_source_is_what_the_rule_takes_for_one,
    a_ban_holds_only_in_the_network_where_it_was_earned,
);

on_both_hooks!(native:
    all_offenders_are_banned_amid_forged_sources,
    the_daemon_reads_only_the_new_bans_unless_the_ring_overflows,
    a_full_pool_spares_no_offender_and_gets_nobody_else_banned,
);

/// Port 1 is a trap, port 22 is safe, and the rest has no rule.
fn rig(engine: Engine, trap: &str) -> Rig {
    let sections = format!(
        "[[rule]]; name = 'ssh'; dport = 22; action = 'pass'; [[rule]]; name = 'a'; dport = 1; {trap}"
    );
    let mut rig = Rig::new(engine, &sections.replace(';', "\n"));
    rig.ns = SECOND;
    rig
}

fn an_offender_is_banned_at_the_last_drop_and_on_time(engine: Engine) {
    for frame in [Frame::default(), Frame::v6()] {
        let mut rig = rig(
            engine,
            "per = 'src'; rate = '1/hour'; capacity = 1; ban_after = '5/10s'; ban_for = '1min'",
        );
        let [trap, safe, other] = [1, 22, 80].map(|port| frame.clone().to_port(port));
        assert_eq!(rig.offer(&trap, 5, 0), 1);
        assert_eq!(rig.offer(&other, 1, 0), 1);
        assert_eq!(rig.offer(&trap, 3, 0) + rig.offer(&other, 1, 0), 0);
        assert_eq!(rig.offer(&safe, 1, 0) + rig.offer(&Frame::from_source(1), 1, 0), 2);
        assert_eq!([rig.counters("a").dropped.packets, rig.stats().banned.packets], [5, 3]);
        rig.ns += 60 * SECOND - 1;
        assert_eq!([rig.offer(&other, 1, 1), rig.offer(&other, 1, 0)], [0, 1]);
        assert_eq!([rig.offer(&trap, 5, 0), rig.offer(&other, 1, 0)], [1, 1]);
        assert_eq!(rig.offer(&trap, 1, 0) + rig.offer(&other, 1, 0), 0);
    }
}

fn drops_that_are_spread_out_ban_nobody(engine: Engine) {
    let mut rig = rig(engine, "action = 'drop'; ban_after = '5/10s'");
    rig.offer(&Frame::default().to_port(1), 50, 2600 * MS);
    assert_eq!(rig.stats().banned.packets, 0);
    rig.offer(&Frame::from_source(1).to_port(1), 6, 2400 * MS);
    assert_eq!(rig.stats().banned.packets, 1);
}

fn a_source_is_what_the_rule_takes_for_one(engine: Engine) {
    for (len, inside, outside) in [
        (56, "2001:db8:0:ff::9", "2001:db8:0:100::1"),
        (64, "2001:db8::8000:0:0:9", "2001:db8:0:1::1"),
        (120, "2001:db8::ff", "2001:db8::100"),
    ] {
        let mut rig = rig(
            engine,
            &format!(
                "action = 'drop'; per = 'src'; prefix4 = 23; prefix6 = {len}; ban_after = '1/s'"
            ),
        );
        rig.offer(&Frame::v6().to_port(1), 1, 0);
        rig.offer(&Frame::from_source(1).to_port(1), 1, 0);
        let [inside, outside] = [inside, outside].map(|it| Frame::between(it, "2001:db8::2"));
        let frames = [inside, outside, Frame::from_source(511), Frame::from_source(512)];
        assert_eq!(frames.map(|it| rig.offer(&it, 1, 0)), [0, 1, 0, 1], "/{len}");
    }
}

fn a_ban_holds_only_in_the_network_where_it_was_earned(engine: Engine) {
    let outer = Frame::between("198.51.100.1", "198.51.100.2");
    // The VLAN tags, and the tunnel's id.
    let frame = |(tags, id): (&[u16], Option<u32>), port| {
        let (inner, tags) = (Frame::default().to_port(port), tags.to_vec());
        match id {
            Some(id) => Tunnel::Gtp(0).wrap(id, &Frame { tags, ..outer.clone() }, &inner),
            None => Frame { tags, ..inner }.bytes(),
        }
    };
    // Each network, written in two ways.
    let networks: [[(&[u16], _); 2]; 6] = [
        [(&[], None), (&[0xe000], None)],
        [(&[100], None), (&[0xe000 + 100], None)],
        [(&[200], None), (&[200, 100], None)],
        [(&[], Some(0)), (&[100], Some(0))],
        [(&[], Some(100)), (&[200], Some(100))],
        [(&[], Some(1 << 31 | 100)), (&[100], Some(1 << 31 | 100))],
    ];
    for per in ["'src'", "['vni', 'src']", "['vlan', 'src']"] {
        let rule = format!(
            "[[rule]]; name = 'a'; dport = 1; per = {per}; action = 'drop'; ban_after = '2/10s'"
        );
        let mut rig = Rig::with(engine, policy_on("tunnels = ['gtp']", &rule.replace(';', "\n")));
        rig.ns = SECOND;
        networks.iter().for_each(|[network, _]| assert!(!rig.passes(&frame(*network, 1))));
        for (turn, [_, offender]) in networks.into_iter().enumerate() {
            for (index, network) in networks.into_iter().enumerate() {
                let passed = network.map(|it| rig.passes(&frame(it, 80)));
                assert_eq!(passed, [index >= turn; 2], "{per}, turn {turn}: {network:?}");
            }
            rig.passes(&frame(offender, 1));
        }
        assert!(!rig.passes(&frame(networks[5][0], 80)));
    }
}

fn the_daemon_reads_only_the_new_bans_unless_the_ring_overflows(engine: Engine) {
    let mut rig = rig(engine, "action = 'drop'; ban_after = '1/s'");
    let tables = rig.datapath.as_ref().unwrap().maps.bans.clone();
    let mut sources = 0..;
    let mut read_after = |offenders| {
        for source in sources.by_ref().take(offenders) {
            rig.offer(&Frame::from_source(source).to_port(1), 1, 0);
        }
        tables.take_new().unwrap().into_iter().map(|it| it.0).collect::<BTreeSet<_>>().len()
    };
    // An earlier test may have left some in the ring.
    read_after(0);
    assert_eq!([5000, 0, 1, 10_000, 2].map(read_after), [5000, 0, 1, 15_001, 2]);
}

fn all_offenders_are_banned_amid_forged_sources(engine: Engine) {
    let (mut rig, mut forged) = (rig(engine, "action = 'drop'; ban_after = '20/10s'"), 1 << 20..);
    for offender in (0..20).flat_map(|_| 0..2000) {
        for source in forged.by_ref().take(3).chain([offender]) {
            rig.offer(&Frame::from_source(source).to_port(1), 1, 10_000);
        }
    }
    assert_eq!((0..4000).map(|it| rig.offer(&Frame::from_source(it), 1, 0)).sum::<u64>(), 2000);
    assert_eq!(rig.stats().banned.packets, 2000);
}

fn a_full_pool_spares_no_offender_and_gets_nobody_else_banned(engine: Engine) {
    for pool in ["fair = false", "fair = true", "defend = true"] {
        let trap = format!(
            "per = 'src'; rate = '100pps'; ban_after = '100/10s'; pool = 'p'
             [[pool]]; name = 'p'; rate = '200pps'; {pool}"
        );
        let mut rig = rig(engine, &trap);
        // Sources 0 to 19 send 80 packets a second, and the next twenty send 320.
        for source in (0..160).flat_map(|_| (0..20).chain((0..4).flat_map(|_| 20..40))) {
            rig.offer(&Frame::from_source(source).to_port(1), 1, 125_000);
        }
        let banned = (0..40).filter(|it| rig.offer(&Frame::from_source(*it), 1, 0) == 0);
        assert_eq!(Vec::from_iter(banned), Vec::from_iter(20..40), "{pool}");
    }
}
