//! What a limit admits of fragmented datagrams can be put together again.

use std::{net::SocketAddr, time::Duration};

use shaper_lab::{
    net::Pair,
    traffic::{Udp, pace},
};

use super::XDP_AND_TC;
use crate::started_with;

const PAYLOAD: usize = 4000;
const FRAGMENTS: u64 = 3;
const BYTES_A_SECOND: f64 = 125_000.0;
const CAPACITY: f64 = 30_000.0;

#[test]
#[ignore = "needs root"]
fn datagrams_arrive_whole_at_the_rate() {
    // With the bytes of one datagram on the wire.
    let cases = [
        ("192.0.2.2:5000", "all", 4110.0),
        ("192.0.2.3:5000", "flow", 4110.0),
        ("[2001:db8::2]:5000", "all", 4194.0),
        ("[2001:db8::3]:5000", "flow", 4194.0),
    ];
    let rules = cases.iter().enumerate().map(|(index, (socket, per, _))| {
        let dst = socket.parse::<SocketAddr>().unwrap().ip();
        format!("[[rule]]\nname = 'r{index}'\nproto = 'udp'\ndst = '{dst}'\nper = '{per}'\nrate = '1mbit'\ncapacity = '{CAPACITY}B'\n")
    });
    let rules = String::from_iter(rules);
    for hook in XDP_AND_TC {
        let pair = Pair::create();
        pair.receiver
            .ip("address add 192.0.2.3/24 dev eth0; address add 2001:db8::3/64 dev eth0 nodad");
        let shaper = started_with(&pair.receiver, &format!("hook = '{hook}'\n{rules}"));
        let sockets = cases.map(|case| Udp::new(&pair.sender, &pair.receiver, case.0));
        let sent = pace(4.0 * BYTES_A_SECOND / PAYLOAD as f64, Duration::from_secs(2), |_| {
            for udp in &sockets {
                udp.from.send(&[0; PAYLOAD]).unwrap();
            }
        });
        for (index, (udp, (socket, per, len))) in sockets.iter().zip(cases).enumerate() {
            let [passed, _] = shaper.settled(&format!("r{index}"), sent.packets * FRAGMENTS);
            let case = format!("{hook}, {socket}, per {per}: {passed} fragments of {sent:?}");
            assert_eq!(passed % FRAGMENTS, 0, "{case}");
            let whole = udp.expect(passed / FRAGMENTS).len();
            let least = 0.85 * BYTES_A_SECOND * sent.at_least.as_secs_f64();
            // The last one starts before the bucket is full.
            let most = BYTES_A_SECOND * sent.at_most.as_secs_f64() + CAPACITY + len;
            assert!((least..=most).contains(&(whole as f64 * len)), "{case}");
        }
    }
}
