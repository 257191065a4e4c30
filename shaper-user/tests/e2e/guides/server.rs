//! `docs/guides/server.md`.

use std::{
    net::{TcpListener, TcpStream},
    time::{Duration, Instant},
};

use shaper_lab::{attack::Kind, flood::flood_during, net::Pair, traffic::Wire, wait_until};

use super::{
    Guide, Machine,
    bans::assert_banned,
    limit::{Limit, assert_gets_through},
};

const GAME: &str = "192.0.2.2:27015";

#[test]
#[ignore = "needs root"]
fn players_and_ssh_get_through_and_floods_do_not() {
    let pair = Pair::create();
    let (mut guide, mut server) = (Guide::open("server"), Machine::new(&pair.receiver));
    let each_player = Limit::pps(200.0);
    let client = |source| pair.udp_from(source, GAME);
    guide.follow_to("systemctl enable", &mut server);
    each_player.assert_lifted(&client("198.51.100.7"));

    guide.follow_to("shaper apply", &mut server);
    assert_ssh_works(&pair);
    guide.follow_to("cp ", &mut server);
    each_player.assert_holds(&[&client("203.0.113.7")]);

    // From here on the policy is the one that a reboot would read.
    guide.follow_to("systemctl reload", &mut server);
    let player = client("198.51.100.7");
    // The game answers its player.
    player.to.send_to(b"welcome", player.from.local_addr().unwrap()).unwrap();
    let learned = Limit { capacity: Duration::from_secs(1), ..Limit::pps(2000.0) };
    let start = Instant::now();
    player.received();
    flood(&pair, || {
        wait_until("the flood is seen", || {
            server.shaper.json("attacks")["attacks"][0]["active"] == true
        });
        let arrived = assert_gets_through(&player) + player.received().len();
        assert!(arrived as f64 <= learned.bound(start) + 50.0, "{arrived} arrived");
        assert_ssh_works(&pair);
        guide.follow_to("shaper attacks 1", &mut server);
    });
    drop(player);

    let cheater = client("203.0.113.66");
    guide.follow_to("shaper ban", &mut server);
    assert_banned(&server.shaper, &cheater);
    guide.follow_to("shaper unban", &mut server);
    assert_gets_through(&cheater);
    drop(cheater);

    guide.follow_to("systemctl disable", &mut server);
    each_player.assert_lifted(&client("203.0.113.9"));
}

#[track_caller]
fn assert_ssh_works(pair: &Pair) {
    let listener = pair.receiver.within(|| TcpListener::bind("192.0.2.2:22").unwrap());
    let address = listener.local_addr().unwrap();
    pair.sender.within(|| TcpStream::connect_timeout(&address, Duration::from_secs(60))).unwrap();
}

/// Floods the game's port from forged addresses, with packets like a player's, while `work` runs.
fn flood(pair: &Pair, work: impl FnOnce()) {
    // The server has no route back to them.
    for device in ["all", "eth0"] {
        pair.receiver.sysctl(&format!("net.ipv4.conf.{device}.rp_filter"), "0");
    }
    let (wire, mut random) = (Wire::open(&pair.sender, "eth0"), fastrand::Rng::with_seed(1));
    let mut forged = || Kind::Forged.frame(false, &mut random).to_port(27015).bytes();
    flood_during(250.0, || wire.send_all(&Vec::from_iter((0..100).map(|_| forged()))), work);
}
