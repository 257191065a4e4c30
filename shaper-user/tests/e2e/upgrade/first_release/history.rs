//! The first release kept no history, and nobody knows when its counters rose.

use nix::sys::signal::{SIGKILL, SIGUSR2};
use shaper_lab::{frame::Frame, net::Pair, shaper::Shaper, traffic::Wire};

use super::program;

#[test]
#[ignore = "needs root"]
fn the_history_starts_at_the_upgrade() {
    let (pair, flags) = (Pair::create(), "eth0 --hook tc --proto udp --rate 1gbit");
    let mut shaper = Shaper::new(program(), &pair.receiver);
    let wire = Wire::open(&pair.sender, "eth0");
    shaper.start(flags);
    wire.repeat(&Frame::default(), 500);
    shaper.stop(SIGUSR2);
    shaper.program = crate::this_version().into();
    for sent in [3, 6] {
        shaper.start(flags);
        wire.repeat(&Frame::default(), 3);
        shaper.settled("default", 500 + sent);
        assert_eq!(shaper.json("usage")["accounts"][0]["directions"][0]["passed"]["packets"], sent);
        shaper.stop(SIGKILL);
    }
}
