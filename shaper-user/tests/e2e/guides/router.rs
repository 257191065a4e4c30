//! `docs/guides/router.md`, with a web, DNS and game server behind the router.

use shaper_lab::{
    frame::Frame,
    site::{Flood, Site},
    traffic::Wire,
    wait_until,
};

use super::{
    Guide, Machine,
    web::{PATIENCE, trial},
};

#[test]
#[ignore = "needs root and a quiet machine"]
fn clients_of_a_flooded_host_get_through_and_forged_neighbours_do_not() {
    let site = Site::new(false, true);
    let mut router = Machine::new(&site.pair.receiver).replacing("203.0.113", "198.18.0");
    let mut guide = Guide::open("router");
    guide.follow_to("systemctl enable", &mut router);
    let dropped = |rule: usize| {
        router.shaper.json("stats")["rules"][rule]["dropped"]["packets"].as_u64().unwrap()
    };

    for flood in [None, Some(Flood::Reflected)] {
        let outcome = trial(flood).run(&site);
        assert!(outcome.served_within(PATIENCE) > 0.95, "{outcome:?}");
        assert!(outcome.players_lost < 0.05 && outcome.lookups_answered > 0.95, "{outcome:?}");
        let is_stopped = dropped(1) > outcome.flood_packets / 2;
        assert!(if flood.is_some() { is_stopped } else { dropped(1) == 0 }, "{}", dropped(1));
    }
    let forged = Frame { src: "198.18.0.9".parse().unwrap(), ..Frame::default() };
    Wire::open(&site.pair.sender, "eth0").repeat(&forged, 10);
    wait_until("the forged packets are dropped", || dropped(0) == 10);
    guide.follow_to("systemctl disable", &mut router);
}
