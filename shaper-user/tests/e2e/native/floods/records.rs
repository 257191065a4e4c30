//! What is kept and told of an attack, and of what a pool has learned.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
    process::Command,
};

use nix::sys::signal::{SIGKILL, SIGTERM};
use serde_json::Value as Json;
use shaper_lab::{
    attack::Kind,
    flood::flood_during,
    frame::Frame,
    net::{Pair, Process, stdout_of},
    shaper::Shaper,
    traffic::Wire,
    wait_until,
};

use crate::{expect_missing, started};

/// Sends 20,000 of these frames a second while `work` runs.
pub fn flooding<T>(
    pair: &Pair,
    mut frame: impl FnMut(&mut fastrand::Rng) -> Frame + Send,
    work: impl FnOnce() -> T,
) -> T {
    let (wire, mut random) = (Wire::open(&pair.sender, "eth0"), fastrand::Rng::with_seed(1));
    flood_during(
        200.0,
        || wire.send_all(&Vec::from_iter((0..100).map(|_| frame(&mut random).bytes()))),
        work,
    )
}

fn latest(shaper: &Shaper) -> Json {
    shaper.request("GET", "/v1/attacks", "")["attacks"][0].clone()
}

#[test]
#[ignore = "needs root"]
fn an_attack_is_told_stored_and_made_a_rule() {
    let pair = Pair::create();
    let flags = "eth0 --defend --metrics 127.0.0.1:9469";
    let mut shaper = started(&pair.receiver, flags);
    assert!(shaper.ok("status").contains("steps in above 2.00 kpps"));
    shaper.write("hook", "#!/bin/sh\ncat >>told\nexit 3\n");
    fs::set_permissions(shaper.path("hook"), Permissions::from_mode(0o755)).unwrap();
    let [out, said] = ["out", "said"].map(|name| File::create(shaper.path(name)).unwrap());
    let mut reader = shaper
        .command("events --kind policy_changed --kind attack_started,attack_ended --exec ./hook");
    let reader = Process::spawn(reader.stdout(out).stderr(said));
    let folder = shaper.path("");
    let read = |name| fs::read_to_string(folder.join(name)).unwrap_or_default();
    let mut weight = 1..;
    wait_until("the reader is there", || {
        shaper.ok(&format!("set default --weight {}", weight.next().unwrap()));
        read("told").contains("policy_changed")
    });

    let reflected = |random: &mut fastrand::Rng| Kind::Reflected.frame(true, random);
    flooding(&pair, reflected, || {
        wait_until("status tells of it", || {
            shaper.ok("status").contains("`total` (ingress) has been flooded")
        });
    });
    wait_until("the program has heard of its end", || {
        read("said").contains("`attack_ended`: it has ended with exit status: 3")
    });
    let told =
        Vec::from_iter(read("told").lines().map(|it| serde_json::from_str::<Json>(it).unwrap()));
    let [.., start, end] = &told[..] else { panic!("{told:?}") };
    assert_eq!((&start["kind"], &end["id"]), (&"attack_started".into(), &1.into()));
    assert!(!read("out").contains("shedding"));
    drop(reader);
    let metrics = pair.receiver.run("curl -sf http://127.0.0.1:9469/metrics");
    assert!(metrics.contains(r#"shaper_attack_active{direction="ingress",pool="total"} 0"#));
    assert!(metrics.contains(r#"shaper_attacks_total{direction="ingress",pool="total"} 1"#));

    let attack = shaper.json("attacks 1");
    shaper.stop(SIGTERM);
    shaper.start(flags);
    assert_eq!(latest(&shaper), attack);
    assert!(shaper.ok("attacks").contains("udp sport 123 dst 2001:db8::2 dport 5000 482 B"));
    let shown = shaper.ok("attacks 1 --pcap sample.pcap");
    let packets = stdout_of(
        Command::new("tcpdump")
            .args(["-nr", "-"])
            .stdin(File::open(shaper.path("sample.pcap")).unwrap())
            .output()
            .unwrap(),
    );
    assert!(packets.lines().count() >= 16, "{packets}");
    assert!(packets.lines().all(|it| it.contains(".123 > 2001:db8::2.5000")), "{packets}");

    let rule = shown.lines().find_map(|it| it.split_once("as a rule: ")).unwrap().1;
    shaper.ok(&format!("add ntp {rule} --action drop"));
    Wire::open(&pair.sender, "eth0").repeat(&reflected(&mut fastrand::Rng::new()), 5);
    assert_eq!(shaper.settled("ntp", 5), [0, 5]);

    shaper.fails("attacks 2", 2, &["no attack has the id 2"]);
    shaper.fails("attacks 1 --pcap no/such/folder", 1, &["cannot write no/such/folder"]);
    shaper.fails("events --kind attack_start", 2, &["attack_started"]);
    shaper.fails("events --exec ./nothing", 2, &["no program"]);
}

#[test]
#[ignore = "needs root"]
fn a_crash_or_a_damaged_file_costs_no_attack_its_id() {
    let pair = Pair::create();
    let mut shaper = started(&pair.receiver, "eth0 --defend --observe");
    let syn = |random: &mut fastrand::Rng| Kind::Syn.frame(false, random);
    let file = shaper.path("data/attacks.redb");
    flooding(&pair, syn, || {
        wait_until("it has lasted", || latest(&shaper)["seconds"].as_f64() > Some(4.0));
        shaper.stop(SIGKILL);
    });
    shaper.start("eth0 --defend --observe");
    let attack = latest(&shaper);
    assert!(
        attack["id"] == 1 && attack["active"] == false && attack["observe"] == true,
        "{attack}"
    );
    assert!(
        attack["would_drop"]["packets"].as_u64() > Some(0) && shaper.verdicts("default")[1] == 0
    );

    shaper.stop(SIGTERM);
    let whole = fs::read(&file).unwrap();
    fs::write(&file, &whole[..100]).unwrap();
    shaper.start("eth0 --defend");
    expect_missing(&shaper, &["attacks"]);
    flooding(&pair, syn, || wait_until("it is listed", || latest(&shaper)["active"] == true));
    wait_until("status tells", || shaper.ok("status").contains("FAILED: cannot save the attacks"));
    fs::write(shaper.path("whole"), whole)
        .and_then(|()| fs::rename(shaper.path("whole"), file))
        .unwrap();
    expect_missing(&shaper, &[]);
    assert_eq!(shaper.json("attacks")["attacks"].as_array().unwrap().len(), 2);
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn what_is_learned_outlasts_a_stop() {
    let pair = Pair::create();
    let mut shaper = started(&pair.receiver, "eth0 --defend");
    let limit = |shaper: &Shaper| {
        let status = shaper.request("GET", "/v1/status", "");
        status["defence"]["learned"][0]["limit_packets_per_second"].as_f64().unwrap()
    };
    let [inside, outside] = [&pair.receiver, &pair.sender].map(|host| Wire::open(host, "eth0"));
    let mut ports = (1..=u16::MAX).cycle();
    let exchange = || {
        let query = Frame { sport: ports.next().unwrap(), ..Frame::default() };
        outside.send(&query.bytes());
        inside.send(&query.reversed().bytes());
    };
    flood_during(3000.0, exchange, || wait_until("it has learned", || limit(&shaper) > 8000.0));
    shaper.stop(SIGTERM);
    shaper.start("eth0 --defend");
    assert!(limit(&shaper) > 7900.0);

    shaper.ok("set total --rate 5kpps");
    wait_until("it has forgotten", || {
        shaper.ok("set total --unset rate");
        let has_forgotten = limit(&shaper) == 2000.0;
        shaper.ok("set total --rate 5kpps");
        has_forgotten
    });
}
