//! Queues through an upgrade from the release.

use std::time::Duration;

use nix::sys::signal::{SIGTERM, SIGUSR2};
use shaper_lab::{flood::flood_during, net::Pair, traffic::Udp, wait_until};

use crate::{fingerprint, this_version, upgrade::released};

const RULE: &str = "--proto udp --direction both --action delay --per all --no-early-drop";

#[test]
#[ignore = "needs root and a stock kernel"]
fn waiting_packets_keep_their_order_and_pace_and_the_old_qdisc_comes_back() {
    let pair = Pair::create();
    pair.sender.receive_in_order();
    pair.receiver.receive_in_order();
    pair.receiver.run("tc qdisc add dev eth0 root handle 7: netem limit 77");
    let (mut shaper, before) = (released(&pair.receiver), fingerprint(&pair.receiver));
    let flags = format!("eth0 {RULE} --rate 10pps --capacity 2s --replace-qdisc");
    shaper.start(&flags);
    let streams = [
        Udp::new(&pair.sender, &pair.receiver, "192.0.2.2:5000"),
        Udp::new(&pair.receiver, &pair.sender, "192.0.2.1:5000"),
    ];
    streams.iter().for_each(Udp::stamp_arrivals);
    let queues = pair.receiver.run("tc qdisc show");

    let mut sent = 0;
    let send = || {
        streams.iter().for_each(|udp| udp.send(sent, 100));
        sent += 1;
    };
    flood_during(100.0, send, || {
        wait_until("the queues are full", || shaper.verdicts("default")[1] > 0);
        assert!(shaper.stop(SIGUSR2).success());
        shaper.program = this_version().into();
        shaper.start(&flags);
    });
    assert_eq!(pair.receiver.run("tc qdisc show"), queues);

    let [passed, _] = shaper.settled("default", 2 * sent);
    let mut arrivals = [Vec::new(), Vec::new()];
    wait_until("all that has passed arrives", || {
        arrivals.iter_mut().zip(&streams).for_each(|(all, udp)| all.extend(udp.arrivals()));
        arrivals.iter().map(Vec::len).sum::<usize>() as u64 >= passed
    });
    assert_eq!(arrivals.concat().len() as u64, passed);
    for arrivals in arrivals {
        assert!(arrivals.is_sorted_by_key(|(number, _)| number), "{arrivals:?}");
        // A bucket that was emptied would let 20 packets more through.
        let time = arrivals.last().unwrap().1 - arrivals[0].1;
        assert!(time >= Duration::from_millis(100) * (arrivals.len() as u32 - 5), "{arrivals:?}");
    }
    assert!(shaper.stop(SIGTERM).success());
    assert_eq!(fingerprint(&pair.receiver), before);
}
