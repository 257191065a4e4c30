//! An ISP's files, addresses in no row, and the changes of a billing system.

use std::{
    fs,
    net::{IpAddr, UdpSocket},
    process::Command,
    time::Instant,
};

use nix::sys::signal::{SIGHUP, SIGKILL};
use serde_json::{Value as Json, json};
use shaper_lab::{
    flood::flood_during,
    frame::Frame,
    isp::{self, Isp},
    net::{Pair, stdout_of},
    shaper::Shaper,
    traffic::Wire,
    wait_until,
};

use crate::shaper;

/// Each bucket passes ten packets and no more.
const PLANS: &str =
    "hook = 'tc'\n[[subscribers]]\nfile = 'plans.csv'\nrate = '1/hour'\ncapacity = 9\nfair = false";
const ROWS: &str = "name,addresses\nblock,100.64.0.0/24\nflat,100.64.0.7\n";
const FAR: &str = "198.51.100.1";

fn started<'a>(pair: &'a Pair, keys: &str) -> Shaper<'a> {
    let mut shaper = shaper(&pair.receiver);
    shaper.write("plans.csv", ROWS);
    shaper.start_with(&format!("{PLANS}\n{keys}"));
    shaper
}

fn download(pair: &Pair, address: &str, packets: u64) {
    let far = if address.contains(':') { "2001:db8:ffff::1" } else { FAR };
    Wire::open(&pair.sender, "eth0").repeat(&Frame::between(far, address), packets);
}

/// Each subscriber's name and how it stands to the file.
fn listed(shaper: &Shaper) -> Vec<String> {
    let all = shaper.json("subscriber list")["subscribers"].take();
    let text = |value: &Json| value.as_str().unwrap().to_owned();
    all.as_array().unwrap().iter().map(|it| text(&it["name"]) + " " + &text(&it["state"])).collect()
}

#[test]
fn the_policies_in_the_manual_are_valid() {
    let (manual, folder) =
        (include_str!("../../../docs/subscribers.md"), tempfile::tempdir().unwrap());
    let blocks = |kind| manual.split("```").filter_map(move |block| block.strip_prefix(kind));
    let files = ["plans.csv", "ShapedDevices.csv"].into_iter().zip(blocks("csv\n"));
    for (name, text) in files.chain(["network.json"].into_iter().zip(blocks("json\n"))) {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let reports = blocks("toml\n").map(|sections| {
        let policy = format!("[[interface]]\nname = 'eth0'\n{sections}");
        fs::write(folder.path().join("policy"), policy).unwrap();
        let mut check = Command::new(crate::this_version());
        let said = stdout_of(
            check.current_dir(&folder).args(["--json", "check", "policy"]).output().unwrap(),
        );
        assert!(!said.contains("warning"), "{said}");
        serde_json::from_str::<Json>(&said).unwrap()["subscribers"].take()
    });
    assert_eq!(Vec::from_iter(reports), [2, 2, 2, 2]);
}

#[test]
#[ignore = "needs root"]
fn each_unlisted_address_gets_a_plan_of_its_own() {
    let pair = Pair::create();
    let shaper =
        started(&pair, "unlisted = ['100.64.0.0/10', '2001:db8:1::/48']\nunlisted_prefix6 = 64");
    assert!(shaper.ok("subscriber list --unlisted").starts_with("no unlisted address"));
    for (address, packets) in [
        ("100.64.0.7", 11),
        ("100.64.0.8", 12),
        ("100.64.9.1", 30),
        ("100.64.9.2", 4),
        ("2001:db8:1:2::1", 8),
        ("2001:db8:1:2::2", 8),
        ("203.0.113.1", 50),
    ] {
        download(&pair, address, packets);
    }
    // Another far end is no way to another bucket.
    for far in [FAR, "198.51.100.2"] {
        Wire::open(&pair.sender, "eth0").repeat(&Frame::between("100.64.9.2", far), 7);
    }
    assert_eq!(shaper.settled("flat", 11), [10, 1]);
    assert_eq!(shaper.settled("block", 12), [10, 2]);
    assert_eq!(shaper.settled("unlisted", 64), [34, 30]);
    assert_eq!(shaper.json("status")["subscribers"], 2);

    let busiest = |flags: &str| {
        let all = shaper.json(&format!("subscriber list --unlisted {flags}"))["unlisted"].take();
        Json::from_iter(all.as_array().unwrap().iter().map(|it| {
            let verdicts = |side: &str| ["passed", "dropped"].map(|key| &it[side][key]["packets"]);
            json!([it["address"], verdicts("download"), verdicts("upload")])
        }))
    };
    let expected = json!([
        ["100.64.9.1", [10, 20], [0, 0]],
        ["100.64.9.2", [4, 0], [10, 4]],
        ["2001:db8:1:2::/64", [10, 6], [0, 0]],
    ]);
    assert_eq!(busiest(""), expected);
    assert_eq!(
        shaper.json("flows unlisted --top 1")["flows"][0]["key"],
        json!({"dst": "100.64.9.1"})
    );
    let explained = shaper.json(&format!("explain --src 100.64.9.2 --dst {FAR}"));
    assert_eq!(
        json!([explained["rule"], explained["direction"], explained["key"]]),
        json!(["unlisted", "upload", {"src": "100.64.9.2"}])
    );

    shaper.ok("subscriber add found --addresses 100.64.9.1");
    download(&pair, "100.64.9.1", 3);
    assert_eq!(shaper.settled("found", 3), [3, 0]);
    assert_eq!(busiest("--top 1"), json!([expected[1]]));
    shaper.ok("subscriber remove block");
    shaper.ok("set unlisted --action drop");
    download(&pair, "100.64.0.8", 5);
    assert_eq!(shaper.settled("unlisted", 69), [34, 35]);
    shaper.fails("subscriber remove unlisted", 2, &["no subscriber"]);
}

#[test]
#[ignore = "needs root"]
fn live_changes_outlast_the_daemon_and_a_reload() {
    let pair = Pair::create();
    let mut shaper = started(&pair, "");
    download(&pair, "100.64.0.7", 11);
    let add = "subscriber add =new/1 --addresses 100.64.0.8,2001:db8:5::/56 --download 2/hour --upload 3/hour";
    assert!(shaper.ok(&format!("{add} --dry-run")).contains("nothing has changed"));
    assert_eq!(shaper.json(add)["changes"], json!(["added subscriber `=new/1`"]));
    let reordered = add.replace("100.64.0.8,2001:db8:5::/56", "2001:db8:5::/56,100.64.0.8");
    assert_eq!([&shaper.json(add)["changed"], &shaper.json(&reordered)["changed"]], [false; 2]);
    shaper.fails(&format!("{add} --circuit-name Mill"), 2, &["exists already", "--replace"]);
    shaper.fails("subscriber add b --addresses 100.64.0.7", 2, &["`flat` has 100.64.0.7"]);
    shaper.fails("subscriber add b --addresses 100.64.0.300", 2, &["no address"]);
    shaper.fails("subscriber add b --addresses 10.0.0.1 --dport 9", 2, &["is for rules"]);
    shaper.fails("subscriber remove flta", 2, &["did you mean `flat`"]);
    shaper.fails("subscriber list --unlisted", 2, &["add unlisted ="]);

    download(&pair, "100.64.0.8", 6);
    shaper.ok(&format!("{add} --circuit-name Mill --replace"));
    shaper.request("DELETE", "/v1/subscribers/block", "");
    shaper.request(
        "PUT",
        "/v1/subscribers/api",
        r#"{"addresses": ["10.0.0.1"], "upload": "5/hour"}"#,
    );
    shaper.ok("set flat --upload 2/hour");
    shaper.stop(SIGKILL);
    shaper.start("--config policy.toml");
    assert_eq!(listed(&shaper), ["flat changed", "=new/1 added", "api added"]);
    let one = &shaper.json("subscriber list =new/1")["subscribers"][0];
    assert_eq!(json!([one["circuit_name"], one["download"]]), json!(["Mill", "2/hour"]));

    // No change has given anybody a new bucket.
    for address in ["100.64.0.7", "2001:db8:5::1", "100.64.0.9"] {
        download(&pair, address, 6);
    }
    assert_eq!(shaper.settled("flat", 17), [10, 7]);
    assert_eq!(shaper.settled("%3Dnew/1", 12), [10, 2]);

    shaper.write("printed.toml", shaper.ok("config"));
    assert_eq!(shaper.json("apply printed.toml --dry-run")["changed"], false);
    shaper.write("plans.csv", format!("{ROWS}api,10.0.0.1"));
    shaper.daemon.as_ref().unwrap().signal(SIGHUP);
    wait_until("the file is read", || shaper.log().contains("read the policy again"));
    assert_eq!(listed(&shaper), ["flat changed", "api changed", "=new/1 added"]);

    shaper.ok("subscriber add late --addresses 10.0.0.2");
    shaper.stop(SIGKILL);
    shaper.write("plans.csv", ROWS);
    shaper.start("--config policy.toml");
    assert_eq!(listed(&shaper), ["flat changed", "=new/1 added", "late added"]);
    shaper.ok("apply policy.toml --discard-live");
    assert_eq!(listed(&shaper), ["block file", "flat file"]);
}

#[test]
#[ignore = "needs root"]
fn a_policy_with_no_file_takes_subscribers_both_ways() {
    let pair = Pair::create();
    let shaper = crate::started_with(&pair.receiver, "hook = 'tc'");
    let add =
        "subscriber add a --addresses 100.64.0.1 --download 1/hour --upload 1/hour --capacity 9";
    shaper.ok(&format!("{add} --confirm-within 100ms"));
    wait_until("the change is undone", || listed(&shaper).is_empty());
    shaper.ok(add);
    download(&pair, "100.64.0.1", 12);
    Wire::open(&pair.receiver, "eth0").repeat(&Frame::between("100.64.0.1", FAR), 13);
    assert_eq!(shaper.settled("a", 25), [20, 5]);
}

/// Counts the packets that arrive at a port.
struct Inbox(UdpSocket, u64);

impl Inbox {
    fn open(pair: &Pair, port: u16) -> Self {
        let socket = pair.receiver.within(|| UdpSocket::bind(("0.0.0.0", port)).unwrap());
        socket.set_nonblocking(true).unwrap();
        Self(socket, 0)
    }

    fn count(&mut self) -> u64 {
        self.1 += std::iter::from_fn(|| self.0.recv(&mut [0]).ok()).count() as u64;
        self.1
    }
}

#[test]
#[ignore = "needs root"]
fn a_large_network_holds_and_loses_nothing_while_it_is_reloaded() {
    const FRAME_BYTES: usize = 1000;
    let (tower, narrow, wide) = (10, 80, 81);
    assert_eq!([narrow, wide].map(Isp::parent), [Some(tower); 2]);
    let bottlenecks = vec![(tower, [3.0, 1000.0]), (narrow, [1.0, 0.5])];
    let (isp, pair) = (Isp { subscribers: 20_000, nodes: 500, bottlenecks }, Pair::create());
    pair.receiver.ip("route add local 100.64.0.0/10 dev lo");
    pair.receiver.ip("route add 100.64.0.0/10 dev eth0");
    let mut shaper = shaper(&pair.receiver);
    isp.write(&shaper, 0);
    shaper.start_with(&format!("hook = 'tc'\n{}", isp::SECTION));
    assert_eq!(shaper.json("status")["subscribers"], 20_000);
    assert_eq!(shaper.json("tree --interval 1ms")["pools"].as_array().unwrap().len(), 500);

    let frame = |subscriber, port| Frame {
        dst: IpAddr::V4(Isp::address(subscriber)),
        ..Frame::default().to_port(port).sized(FRAME_BYTES)
    };
    let from = |subscriber| Frame {
        src: frame(subscriber, 0).dst,
        ..Frame::between(FAR, FAR).sized(FRAME_BYTES)
    };
    // From all over the file, below other sites than the tower's.
    let quiet = Vec::from_iter((0..40).map(|n| 500 * n + 150 + n));
    let (wire, mut inboxes) =
        (Wire::open(&pair.sender, "eth0"), [1, 2, 3].map(|it| Inbox::open(&pair, it)));
    let (mut rounds, begun) = (0, Instant::now());
    let send = || {
        let row = 500 * (rounds % 4);
        let frames = [
            frame(quiet[rounds as usize % 40], 1),
            frame(row + narrow, 2),
            frame(row + wide, 3),
            from(row + narrow),
        ];
        frames.iter().for_each(|frame| wire.send(&frame.bytes()));
        inboxes.iter_mut().for_each(|inbox| _ = inbox.count());
        rounds += 1;
    };
    flood_during(1000.0, send, || {
        for edition in 1..=4 {
            isp.write(&shaper, edition);
            let changes = shaper.json("apply policy.toml")["changes"].take();
            assert_eq!(changes.as_array().unwrap().len(), 400);
            shaper
                .ok("subscriber add new --addresses 100.64.0.1 --rate 9mbit --parent-node node-80");
            shaper.ok("subscriber remove new");
        }
        wait_until("each bottleneck has dropped packets", || {
            let pools = shaper.request("GET", "/v1/stats?rule=c0", "")["pools"].take();
            let has_dropped = |pool: &&Json| pool["dropped"]["packets"].as_u64() > Some(0);
            pools.as_array().unwrap().iter().filter(has_dropped).count() == 3
        });
    });
    let seconds = begun.elapsed().as_secs_f64();

    wait_until("every packet of the quiet has arrived", || inboxes[0].count() == u64::from(rounds));
    let counted = quiet.iter().map(|it| shaper.verdicts(&format!("c{it}")));
    assert_eq!(counted.map(|[passed, _]| passed).sum::<u64>(), u64::from(rounds));
    let uploaded = (0..4).map(|row| {
        let upload = &shaper.rule(&format!("c{}", 500 * row + narrow))["directions"][1];
        upload["passed"]["packets"].as_u64().unwrap()
    });
    let [_, below_narrow, below_wide] = inboxes.each_mut().map(Inbox::count);
    for (packets, megabits) in
        [(below_narrow, 1.0), (below_narrow + below_wide, 3.0), (uploaded.sum(), 0.5)]
    {
        let each_second = megabits * 1e6 / 8.0 / FRAME_BYTES as f64;
        // A bucket holds 250 ms, and its last packet may overfill it.
        let (capacity, most) = (each_second * 0.25, each_second * (seconds + 0.25) + 1.0);
        assert!(
            (capacity..=most).contains(&(packets as f64)),
            "{packets} in {seconds} s at {megabits}"
        );
    }
}
