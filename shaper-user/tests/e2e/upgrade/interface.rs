//! Whatever the release takes and says, this version does too. The release itself is the list.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    path::Path,
    process::Command,
};

use nix::sys::signal::SIGUSR2;
use serde_json::{Value as Json, json};
use shaper_lab::{
    frame::Frame,
    net::{Pair, Process, stdout_of},
    shaper::Shaper,
    traffic::Wire,
    wait_until,
};

use super::{assert_includes, release};
use crate::this_version;

const EVERY_KEY: &str = include_str!("every-key.toml");
const CAPTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/dns.pcap");

const COMMANDS: &[&str] = &[
    "set flows --leak-rate 2/hour --burst 9 --for 1h",
    "add extra --dport 7 --action drop --before flows --confirm-within 1h",
    "status",
    "confirm",
    "add brief --dport 8 --action drop --for 1h",
    "set web --weight 3 --dry-run",
    "subscriber add bob --addresses 192.0.2.8 --download 5mbit --upload 1mbit",
    "subscriber list",
    "subscriber remove bob",
    "ban 203.0.113.9 --for 1h --reason scans",
    "bans",
    "explain --src 203.0.113.9 --dst 192.0.2.2",
    "unban 203.0.113.9",
    "attacks",
    "tree",
    "show ann",
    "show town",
    "usage",
    "usage flows",
    "remove extra --dry-run",
    "stats",
    "flows",
    "config",
    "quota show",
    "quota grant metered 5kB --key 192.0.2.0/24",
    "quota reset metered",
    "explain --src 192.0.2.1 --dst 192.0.2.2 --proto udp --dport 9",
    "explain --src 192.0.2.1 --dst 192.0.2.2 --proto udp --dport 5000",
    "inject uplink --overload 50 --for 100ms",
    "check policy.toml",
    "check banned.txt",
    "simulate dns.pcap --config policy.toml",
    "apply policy.toml",
    "remove missing",
    "doctor",
];

/// Each with its method, target and body.
const REQUESTS: &[&str] = &[
    "GET /v1/status ",
    "GET /v1/stats?rule=flows ",
    "GET /v1/flows?top=5&rule=flows ",
    "GET /v1/policy ",
    "GET /v1/tree?interval=10ms&top=3 ",
    "GET /v1/show?name=flows&interval=10ms&top=3 ",
    "GET /v1/usage?name=flows&since=1h ",
    "GET /v1/attacks ",
    r#"POST /v1/bans {"addresses": ["203.0.113.8"], "for": "1h", "reason": "a", "keep_longer": true}"#,
    "GET /v1/bans?address=203.0.113.8&top=5 ",
    r#"POST /v1/bans/lift {"addresses": ["203.0.113.8"], "reason": "a"}"#,
    r#"PUT /v1/subscribers/eve {"addresses": "192.0.2.9", "download": "5mbit", "upload": "1mbit"}"#,
    "GET /v1/subscribers?name=eve ",
    "GET /v1/subscribers?unlisted=true&top=5 ",
    "DELETE /v1/subscribers/eve ",
    "GET /v1/containers ",
    "DELETE /v1/containers/lab/missing/eth0 ",
    r#"POST /v1/containers/keep {"network": "lab", "endpoints": []}"#,
    "GET /v1/explain?src=192.0.2.1&dst=192.0.2.2&dport=9 ",
    "GET /v1/quotas?rule=metered&top=5 ",
    "POST /v1/quotas/grant?rule=metered&key=192.0.2.0/24&amount=1kB ",
    "POST /v1/quotas/reset?rule=metered&key=192.0.2.0/24 ",
    // It outlasts the commands, or what they say would depend on their speed.
    "POST /v1/pools/uplink/inject?overload=100&for=1h ",
    r#"PUT /v1/rules/new?before=flows {"src_file": "a", "files": {"a": "10.0.0.1"}, "action": "drop"}"#,
    r#"PATCH /v1/rules/new?for=1h {"dport": 3, "sport": null}"#,
    "DELETE /v1/rules/new?confirm_within=1h ",
    "POST /v1/confirm ",
    r#"PUT /v1/policy?dry_run=true {"text": "[[interface]]\nname = 7", "path": "a.toml"}"#,
    r#"PATCH /v1/rules/flows {"rate": "10"}"#,
    "DELETE /v1/rules/missing ",
    "GET /v1/missing ",
];

/// Each kind, and the rule or pool that it is about.
const EVENTS: &[(&str, &str)] = &[
    ("policy_changed", "flows"),
    ("flow_limited", "flows"),
    ("flow_released", "flows"),
    ("banned", "trap"),
    ("unbanned", "10.0.0.1"),
    ("quota_low", "metered"),
    ("quota_spent", "metered"),
    ("shedding_started", "uplink"),
    ("shedding_ended", "uplink"),
];

/// One line for each thing that somebody's script may rely on.
type Facts = BTreeSet<String>;

#[track_caller]
fn assert_none_is_lost(old: &Facts, new: &Facts, at_least: usize) {
    assert!(old.len() >= at_least, "only {} facts were found: {old:#?}", old.len());
    let lost = Vec::from_iter(old.difference(new));
    assert!(lost.is_empty(), "only the release has {lost:#?}");
}

fn add_commands_and_flags(facts: &mut Facts, program: &Path, command: &str) {
    let output = Command::new(program).args(command.split_whitespace()).arg("--help").output();
    let help = stdout_of(output.unwrap());
    let options = help.lines().map(str::trim).filter(|line| line.starts_with('-'));
    let names = options.flat_map(|line| line.split("  ").next().unwrap().split([' ', ',']));
    let negations = help.split([' ', '\n', ']']).filter(|word| word.starts_with("--no-"));
    let flags = names.filter(|word| word.starts_with('-')).chain(negations);
    facts.extend(flags.map(|flag| format!("{command} {flag}")));

    let section = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let rows = section.map_while(|line| line.strip_prefix("  "));
    for name in rows.filter_map(|row| row.split(' ').next()).filter(|it| !["", "help"].contains(it))
    {
        add_commands_and_flags(facts, program, &format!("{command} {name}"));
    }
}

#[test]
#[ignore = "needs the release"]
#[cfg(feature = "fleet")]
fn commands_and_flags() {
    let [old, new] = [release(), this_version().into()].map(|program| {
        let mut facts = Facts::new();
        add_commands_and_flags(&mut facts, &program, "");
        facts
    });
    assert_none_is_lost(&old, &new, 400);
}

/// The path to each value, with its type.
fn add_keys(facts: &mut Facts, path: &str, json: &Json) {
    facts.insert(path.into());
    let kind = match json {
        Json::Object(object) => {
            return object
                .iter()
                .for_each(|(key, it)| add_keys(facts, &format!("{path}.{key}"), it));
        }
        Json::Array(array) => {
            return array.iter().for_each(|it| add_keys(facts, &format!("{path}[]"), it));
        }
        Json::Null => return,
        Json::Bool(_) => "boolean",
        Json::Number(_) => "number",
        Json::String(_) => "string",
    };
    facts.insert(format!("{path}: {kind}"));
}

fn add_metrics(facts: &mut Facts, text: &str) {
    for line in text.lines().filter(|line| !line.starts_with("# HELP")) {
        let fact = if line.starts_with('#') { line } else { line.rsplit_once(' ').unwrap().0 };
        facts.insert(fact.into());
    }
}

fn wait_for_event(shaper: &Shaper, (kind, subject): (&str, &str)) -> Json {
    let mut found = None;
    wait_until(kind, || {
        let text = fs::read_to_string(shaper.path("events")).unwrap();
        let lines = text.lines().filter(|line| line.contains(subject));
        let mut events = lines.filter_map(|line| serde_json::from_str::<Json>(line).ok());
        found = events.find(|event| event["kind"] == kind);
        found.is_some()
    });
    found.unwrap()
}

/// Uses all that there is. Gives the facts, and the policy as the daemon has read it.
fn tour(daemon: &Path, client: &Path) -> (Facts, Json) {
    let pair = Pair::create();
    let (mut shaper, mut facts) = (Shaper::new(daemon, &pair.receiver), Facts::new());
    // A build with no fleet refuses that section, which comes last.
    let end = EVERY_KEY.find("[fleet]").filter(|_| cfg!(not(feature = "fleet")));
    shaper.write("policy.toml", &EVERY_KEY[..end.unwrap_or(EVERY_KEY.len())]);
    shaper.write("banned.txt", "203.0.113.0/24");
    shaper.write("plans.csv", "name,addresses,download,upload\nann,192.0.2.7,5mbit,1mbit");
    let site = json!({"downloadBandwidthMbps": 100, "uploadBandwidthMbps": 50});
    shaper.write("network.json", json!({"site": site}).to_string());
    fs::copy(CAPTURE, shaper.path("dns.pcap")).unwrap();
    shaper.start("--config policy.toml");
    shaper.program = client.into();
    let config = shaper.ok("--json config").replace(shaper.path("").to_str().unwrap(), "");

    let events = File::create(shaper.path("events")).unwrap();
    let reader = Process::spawn(shaper.command("events --json").stdout(events));
    let mut bytes = 0;
    wait_until("the reader listens", || {
        bytes += 1;
        shaper.request("PATCH", "/v1/rules/flows", &json!({"overhead": bytes}).to_string());
        fs::metadata(shaper.path("events")).unwrap().len() > 0
    });
    // Or what is said of this pool would depend on how busy the CPUs are.
    shaper.request("POST", "/v1/pools/work/inject?overload=100&for=1h", "");
    let wire = Wire::open(&pair.sender, "eth0");
    wire.repeat(&Frame::default(), 20);
    wire.repeat(&Frame::default().to_port(9).sized(1000), 200);
    shaper.request("POST", "/v1/pools/uplink/inject?overload=100&for=1min", "");
    wire.repeat(&Frame::v6().to_port(9), 1);
    wait_for_event(&shaper, ("shedding_started", "uplink"));
    shaper.request("POST", "/v1/pools/uplink/inject?overload=0&for=1ms", "");
    wire.repeat(&Frame::from_source(1).to_port(23), 3);
    wait_for_event(&shaper, ("banned", "trap"));
    shaper.request("POST", "/v1/bans/lift", r#"{"all": true}"#);
    EVENTS.iter().for_each(|it| add_keys(&mut facts, it.0, &wait_for_event(&shaper, *it)));
    drop(reader);
    add_metrics(&mut facts, &pair.receiver.run("curl -sf http://127.0.0.1:9469/metrics"));

    for request in REQUESTS {
        let [method, target, body] = Vec::from_iter(request.splitn(3, ' '))[..] else { panic!() };
        let (status, answer) = shaper.try_request(method, target, body).unwrap();
        add_keys(&mut facts, &format!("{method} {target} gives {status} "), &answer);
    }
    for line in COMMANDS {
        let output = shaper.output(&format!("--json {line}"));
        let answer = serde_json::from_slice(&output.stdout).unwrap_or_default();
        add_keys(&mut facts, &format!("`{line}` ends with {} ", output.status), &answer);
    }
    shaper.stop(SIGUSR2);
    for (step, line) in ["status", "detach", "status"].into_iter().enumerate() {
        let answer = serde_json::from_slice(&shaper.output(&format!("--json {line}")).stdout);
        add_keys(&mut facts, &format!("with no daemon {step}: `{line}` "), &answer.unwrap());
    }
    (facts, serde_json::from_str(&config).unwrap())
}

#[test]
#[ignore = "needs root"]
fn policy_keys_routes_json_events_and_metrics_with_a_client_of_either_age() {
    let (old, new) = (release(), Path::new(this_version()));
    let (facts, config) = tour(&old, &old);
    for (daemon, client) in [(new, new), (new, &old), (&old, new)] {
        println!("{} asks {}", client.display(), daemon.display());
        let now = tour(daemon, client);
        assert_none_is_lost(&facts, &now.0, 1000);
        assert_includes(&now.1, &config);
    }
}
