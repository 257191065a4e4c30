//! Kills, hostile clients, a full disk and endless changes.

mod stalls;

use std::{
    fs,
    io::Write,
    os::unix::net::UnixStream,
    process::Command,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread::{self, sleep},
    time::Duration,
};

use nix::sys::signal::SIGKILL;
use serde_json::{Value as Json, json};
use shaper_lab::{
    disk::SmallDisk,
    frame::Frame,
    net::{Pair, stdout_of},
    shaper::{Shaper, request, response},
    traffic::{Udp, Wire, pace},
    wait_until,
};

use crate::{fingerprint, shaper, started};

/// How many maps, programs and links there are in the kernel.
fn kernel_objects() -> [usize; 3] {
    ["map", "prog", "link"].map(|kind| {
        let list =
            stdout_of(Command::new("bpftool").args(["--json", kind, "show"]).output().unwrap());
        serde_json::from_str::<Vec<Json>>(&list).unwrap().len()
    })
}

/// The kernel frees objects a moment after their last use.
#[track_caller]
fn assert_no_more_objects_than(before: [usize; 3]) {
    wait_until("no object has leaked", || {
        kernel_objects().iter().zip(before).all(|(now, before)| *now <= before)
    });
}

fn set_rate(socket: &std::path::Path, pps: u64) -> bool {
    request(
        socket,
        "PATCH",
        "/v1/rules/changing",
        &json!({"rate": format!("{pps}pps")}).to_string(),
    )
    .is_some_and(|it| it.0 == 200)
}

fn rate(shaper: &Shaper) -> u64 {
    let status = shaper.request("GET", "/v1/status", "");
    let rule =
        status["rules"].as_array().unwrap().iter().find(|rule| rule["name"] == "changing").unwrap();
    let rate: f64 = rule["rate"].as_str().unwrap().split(' ').next().unwrap().parse().unwrap();
    (if rule["rate"].as_str().unwrap().ends_with("kpps") { rate * 1000.0 } else { rate }).round()
        as u64
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn two_hundred_kills_leave_no_gap_leak_or_lost_change() {
    let pair = Pair::create();
    let (objects, before) = (kernel_objects(), fingerprint(&pair.receiver));
    let mut shaper = shaper(&pair.receiver);
    shaper.start_with(
        "[daemon]\nmax_flows = 1024
         [[rule]]\nname = 'full'\ndport = 5000\nrate = '1/hour'\ncapacity = 9
         [[rule]]\nname = 'open'\ndport = 5001\nrate = '1gbit'
         [[rule]]\nname = 'changing'\ndport = 5002\nrate = '1pps'",
    );
    let udp = [5000, 5001]
        .map(|port| Udp::new(&pair.sender, &pair.receiver, &format!("192.0.2.2:{port}")));
    let is_done = AtomicBool::new(false);
    let sent = thread::scope(|scope| {
        let traffic = scope.spawn(|| {
            let burst = |_| {
                pace(1000.0, Duration::from_millis(100), |_| {
                    udp.iter().for_each(|it| it.send(0, 100))
                })
                .packets
            };
            (0..3000).take_while(|_| !is_done.load(Relaxed)).map(burst).sum()
        });
        let (mut random, mut acknowledged) = (fastrand::Rng::with_seed(4), 1);
        for round in 0..200 {
            let socket = shaper.socket();
            let changes = scope.spawn(move || {
                let egress = r#"{"direction": "egress", "dport": 9, "action": "drop"}"#;
                let change = |pps: &u64| {
                    request(&socket, ["PUT", "DELETE"][*pps as usize % 2], "/v1/rules/out", egress);
                    set_rate(&socket, *pps)
                };
                (acknowledged + 1..acknowledged + 1000)
                    .take_while(change)
                    .last()
                    .unwrap_or(acknowledged)
            });
            sleep(Duration::from_micros(random.u64(..120_000)));
            shaper.stop(SIGKILL);
            acknowledged = changes.join().unwrap();
            if round % 2 == 0 {
                shaper.spawn(shaper.command("run --config policy.toml"));
                sleep(Duration::from_micros(random.u64(..250_000)));
                shaper.stop(SIGKILL);
            }
            shaper.start("--config policy.toml");
            assert!([acknowledged, acknowledged + 1].contains(&rate(&shaper)), "round {round}");
            acknowledged = rate(&shaper);
        }
        is_done.store(true, Relaxed);
        traffic.join().unwrap()
    });
    assert_eq!(
        [shaper.settled("full", sent), shaper.settled("open", sent)],
        [[10, sent - 10], [sent, 0]]
    );
    udp[0].expect(10);
    drop(shaper);
    assert_eq!(fingerprint(&pair.receiver), before);
    assert_no_more_objects_than(objects);
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn ten_thousand_changes_leak_nothing() {
    let pair = Pair::create();
    let shaper = started(&pair.receiver, "eth0 --rate 1mbit");
    let change = |number: u32| match number % 4 {
        0 => shaper.request(
            "PUT",
            &format!("/v1/rules/r{number}"),
            r#"{"dport": 9, "action": "drop"}"#,
        ),
        3 => shaper.request("DELETE", &format!("/v1/rules/r{}", number - 3), ""),
        _ => shaper.request(
            "PATCH",
            "/v1/rules/default",
            &json!({"rate": format!("{number}kbit")}).to_string(),
        ),
    };
    let files = |folder: String| fs::read_dir(folder).unwrap().count();
    let usage = || {
        let mappings = fs::read_to_string(format!("/proc/{}/maps", shaper.pid()))
            .unwrap()
            .matches("bpf-map")
            .count();
        [
            files(format!("/proc/{}/fd", shaper.pid())),
            mappings,
            files(shaper.path("run/state").display().to_string()),
        ]
    };
    (0..100).for_each(|number| drop(change(number)));
    let (objects, before, memory) = (kernel_objects(), usage(), shaper.memory("RssAnon"));
    (100..10_100).for_each(|number| assert_eq!(change(number)["changed"], true));
    wait_until("nothing is left open", || {
        usage().iter().zip(before).all(|(now, before)| *now <= before)
    });
    assert_no_more_objects_than(objects);
    let grown = shaper.memory("RssAnon").saturating_sub(memory);
    println!("the daemon has grown by {grown} bytes");
    assert!(grown < 1_000_000, "a hundred bytes a change would show");
}

#[test]
#[ignore = "needs root"]
fn hostile_clients_are_refused_and_stall_nobody() {
    let pair = Pair::create();
    let shaper = started(&pair.receiver, "eth0 --rate 1mbit");
    let send = |text: &str| {
        let mut stream = UnixStream::connect(shaper.socket()).unwrap();
        stream.write_all(text.as_bytes()).unwrap();
        stream
    };
    let slow =
        [send("GET /v1/sta"), send("PUT /v1/policy HTTP/1.0\r\ncontent-length: 99\r\n\r\n{")];
    for (method, target, body, status, words) in [
        ("PATCH", "/v1/rules/default", "{", 400, "not the JSON"),
        ("PATCH", "/v1/rules/default", &"[".repeat(100_000), 400, "not the JSON"),
        ("PATCH", "/v1/rules/default", r#"{"rat": 1}"#, 400, "`rate`"),
        ("PATCH", "/v1/rules/default", r#"{"src_file": "/etc/hosts"}"#, 400, "lacks the text"),
        ("PATCH", "/v1/rules/default?for=soon", "{}", 400, "no time"),
        ("GET", "/v2/status", "", 404, "no route"),
        ("POST", "/v1/status", "", 405, "no route"),
    ] {
        let (got, json) = shaper.try_request(method, target, body).unwrap();
        assert!(got == status && json["error"].as_str().unwrap().contains(words), "{got} {json}");
    }
    assert_eq!(
        response(send("PUT /v1/policy HTTP/1.0\r\ncontent-length: 999999999999\r\n\r\n"))
            .unwrap()
            .0,
        413
    );
    assert_eq!(response(send("\x16\x03\x01 hello\r\n\r\n")).unwrap().0, 400);

    let idle = Vec::from_iter((0..600).map(|_| send("")));
    wait_until("it says that it is busy", || {
        shaper.try_request("GET", "/v1/status", "").is_some_and(|it| it.0 == 503)
    });
    drop(idle);
    wait_until("it answers again", || {
        shaper.try_request("GET", "/v1/status", "").is_some_and(|it| it.0 == 200)
    });
    thread::scope(|scope| {
        for number in 0..100 {
            let shaper = &shaper;
            scope.spawn(move || {
                shaper.request("PUT", &format!("/v1/rules/r{number}"), r#"{"action": "pass"}"#)
            });
        }
    });
    assert_eq!(shaper.json("stats")["rules"].as_array().unwrap().len(), 101);
    assert_eq!(slow.map(|stream| response(stream).map(|it| it.0)), [None, Some(408)]);
}

#[test]
#[ignore = "needs root"]
fn a_full_disk_changes_nothing_and_holds_no_rollback_up() {
    let pair = Pair::create();
    let mut shaper = shaper(&pair.receiver);
    let disk = SmallDisk::mount(shaper.path("run"), 64_000);
    shaper.start("eth0 --proto udp --action drop");
    shaper.ok("set default --dport 1 --confirm-within 2s");
    disk.fill();
    shaper.fails("set default --action pass", 1, &["nothing has changed", "No space left"]);
    wait_until("the rollback is made", || !shaper.ok("config").contains("dport"));
    Wire::open(&pair.sender, "eth0").repeat(&Frame::default(), 3);
    assert_eq!(shaper.settled("default", 3), [0, 3]);
    disk.empty();
    assert_eq!(shaper.json("set default --action pass")["changed"], true);
}
