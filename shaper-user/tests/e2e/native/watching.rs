//! Metrics, events, `top` and the API, as their users reach them.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    process::Stdio,
};

use nix::sys::signal::SIGKILL;
use serde_json::Value as Json;
use shaper_lab::{
    frame::Frame,
    net::{Pair, Process, stdout_of},
    traffic::Wire,
    wait_until,
};

use crate::{TEN_PACKETS, started, started_with, this_version};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const POLICY: &str =
    "[daemon]\nmetrics = '127.0.0.1:9469'\n[[pool]]\nname = 'uplink'\nrate = '1gbit'
    [[rule]]\nname = \"odd\\\"\\\\\\n\"\ndport = 9\nquota = '5 packets/day'\npool = 'uplink'
    [[rule]]\nname = 'default'\nproto = 'udp'\nper = 'src'\nrate = '1/hour'\ncapacity = 9";

#[test]
#[ignore = "needs root"]
fn prometheus_accepts_and_scrapes_the_metrics() {
    let pair = Pair::create();
    let shaper = started_with(&pair.receiver, POLICY);
    Wire::open(&pair.sender, "eth0").repeat(&Frame::default(), 25);
    shaper.write("metrics", pair.receiver.run("curl -sf http://127.0.0.1:9469/metrics"));
    stdout_of(
        shaper
            .tool("promtool")
            .args(["check", "metrics"])
            .stdin(fs::File::open(shaper.path("metrics")).unwrap())
            .output()
            .unwrap(),
    );
    stdout_of(
        shaper
            .tool("promtool")
            .args(["test", "rules", &format!("{ROOT}/packaging/alerts-test.yml")])
            .output()
            .unwrap(),
    );
    assert!(
        pair.receiver.run("curl -s -X POST http://127.0.0.1:9469/v1/confirm").contains("no route")
    );

    shaper.write("prometheus.yml", "scrape_configs: [{job_name: shaper, scrape_interval: 1s, static_configs: [{targets: ['127.0.0.1:9469']}]}]");
    let flags = [
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=tsdb",
        "--web.listen-address=127.0.0.1:9090",
    ];
    let _prometheus = Process::spawn(shaper.tool("prometheus").args(flags).stderr(Stdio::null()));
    let query = r#"query=shaper_packets_total{rule="default",verdict="dropped"} and on() shaper_quota_keys{rule="odd\"\\\n"}"#;
    wait_until("Prometheus has the count", || {
        let answer = shaper
            .tool("curl")
            .args(["-s", "--data-urlencode", query, "http://127.0.0.1:9090/api/v1/query"])
            .output()
            .unwrap();
        serde_json::from_slice::<Json>(&answer.stdout)
            .is_ok_and(|it| it["data"]["result"][0]["value"][1] == "15")
    });
}

#[test]
#[ignore = "needs root"]
fn events_tell_the_story_and_a_flood_is_no_flood_of_them() {
    let pair = Pair::create();
    let shaper = started_with(&pair.receiver, POLICY);
    let mut stalled = UnixStream::connect(shaper.socket()).unwrap();
    stalled.write_all(b"GET /v1/events HTTP/1.0\r\n\r\n").unwrap();
    let mut reader = Process::spawn(
        shaper.command("events --json").stdout(fs::File::create(shaper.path("events")).unwrap()),
    );
    let count = |kind: &str| {
        let lines = BufReader::new(fs::File::open(shaper.path("events")).unwrap()).lines();
        lines
            .filter(|line| {
                serde_json::from_str::<Json>(line.as_ref().unwrap())
                    .is_ok_and(|event| event["kind"] == kind)
            })
            .count()
    };
    let mut overhead = 0;
    wait_until("the reader listens", || {
        overhead += 1;
        shaper.ok(&format!("set default --overhead {overhead}"));
        count("policy_changed") > 0
    });
    let wire = Wire::open(&pair.sender, "eth0");
    wire.repeat(&Frame::default(), 20);
    wire.repeat(&Frame::default().to_port(9), 9);
    shaper.request("POST", "/v1/pools/uplink/inject?overload=100&for=1min", "");
    wire.repeat(&Frame::v6().to_port(9), 1);
    for kind in [
        "flow_limited",
        "flow_released",
        "quota_low",
        "quota_spent",
        "shedding_started",
        "shedding_ended",
    ] {
        wait_until(kind, || count(kind) == 1);
    }
    let start = std::time::Instant::now();
    (0..3000).for_each(|number| wire.repeat(&Frame::from_source(number), 12));
    let allowed = 110.0 + 100.0 * start.elapsed().as_secs_f64();
    pair.receiver.ip("link delete eth0");
    wait_until("the losses are told", || {
        count("events_lost") > 0 && count("interface_removed") == 1
    });
    assert!(count("flow_limited") as f64 <= allowed && reader.0.try_wait().unwrap().is_none());
}

#[test]
#[ignore = "needs root"]
fn top_changes_a_rate_outlives_a_restart_and_restores_the_terminal() {
    let pair = Pair::create();
    let flags = format!("eth0 --per src {TEN_PACKETS}");
    let mut shaper = started(&pair.receiver, &flags);
    Wire::open(&pair.sender, "eth0").repeat(&Frame::default(), 25);
    let socket = shaper.path("tmux");
    let _server = Process::spawn(
        shaper
            .tool("tmux")
            .args(["-D", "-u", "-f", "/dev/null", "-S"])
            .arg(&socket)
            .stdin(Stdio::null()),
    );
    wait_until("tmux listens", || socket.exists());
    let (run_dir, tmux) = (shaper.path("run"), |words: &[&str]| {
        stdout_of(
            std::process::Command::new("tmux")
                .arg("-uS")
                .arg(&socket)
                .args(words)
                .output()
                .unwrap(),
        )
    });
    tmux(&[
        "new-session",
        "-d",
        "-x",
        "80",
        "-y",
        "24",
        &format!("{} --run-dir {} top; stty -a; sleep 99", this_version(), run_dir.display()),
    ]);
    let shows = |text: &str| wait_until(text, || tmux(&["capture-pane", "-p"]).contains(text));
    shows("src 192.0.2.1");
    tmux(&["send-keys", "r", "7pps", "Enter"]);
    shows("1/hour → 7 pps");
    shaper.stop(SIGKILL);
    shows("no daemon answers");
    shaper.start(&flags);
    shaper.ok("set default --rate 8pps");
    tmux(&["resize-window", "-x", "120", "-y", "30"]);
    shows("8 pps");
    tmux(&["send-keys", "q"]);
    shows(" icanon");
}

#[test]
#[ignore = "needs root"]
fn the_curl_examples_in_the_manual_work() {
    let pair = Pair::create();
    let shaper = started_with(&pair.receiver, POLICY);
    let manual = fs::read_to_string(format!("{ROOT}/docs/api.md")).unwrap();
    let examples = Vec::from_iter(manual.lines().filter(|line| line.starts_with("curl ")));
    assert!(examples.len() >= 5);
    for example in examples {
        let answer = stdout_of(
            shaper
                .tool("sh")
                .env("SOCKET", shaper.socket())
                .args(["-c", example])
                .output()
                .unwrap(),
        );
        assert!(
            serde_json::from_str::<Json>(&answer).unwrap()["error"].is_null(),
            "{example}: {answer}"
        );
    }
}

#[test]
#[ignore = "needs root"]
fn delay_runs_with_fq_or_not_at_all() {
    let pair = Pair::create();
    let has_fq = pair
        .sender
        .command("tc")
        .args("qdisc add dev eth0 root fq".split(' '))
        .output()
        .unwrap()
        .status
        .success();
    let (shaper, before) =
        (started(&pair.receiver, "eth0 --rate 1mbit"), pair.receiver.run("ip -oneline link"));
    let said = shaper.output("set default --action delay");
    assert_eq!(
        [
            said.status.success(),
            !String::from_utf8_lossy(&said.stderr).contains("sch_fq"),
            !shaper.ok("doctor").contains("sch_fq")
        ],
        [has_fq; 3]
    );
    assert_eq!(pair.receiver.run("ip -oneline link") != before, has_fq);
}
