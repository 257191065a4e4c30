//! `shaper show` under traffic.

use serde_json::{Value as Json, json};
use shaper_lab::{
    frame::Frame, net::Pair, shaper::Shaper, steady::flowing, traffic::Wire, wait_until,
};

use crate::{shaper, this_version};

const POLICY: &str = "[[pool]]\nname = 'uplink'\ndownload = '1gbit'\nupload = '1gbit'
    [[pool]]\nname = 'town'\nparent = 'uplink'\nupload = '500mbit'
    [[rule]]\nname = 'office'\nsrc = '172.16.0.0/12'\nper = 'src'\nrate = '1gbit'\nquota = '1GB/day'
    [[subscribers]]\nfile = 'plans.csv'\npool = 'town'\nquota = '1TB/month'";
const PLANS: &str = "name,addresses,download,upload
ann,10.0.0.1 2001:db8:1::/48,100mbit,20mbit\nbob,10.0.0.2,100mbit,20mbit\n";

fn host(pair: &Pair) -> Shaper<'_> {
    let mut shaper = shaper(&pair.receiver);
    shaper.write("plans.csv", PLANS);
    shaper.write_policy(&format!("hook = 'tc'\n{POLICY}"));
    shaper.start("--config policy.toml");
    shaper
}

/// Gives the first overview in which the upload passes or drops something, and is held back like this.
#[track_caller]
fn once_held(shaper: &Shaper, name: &str, by: Json) -> Json {
    let mut overview = Json::Null;
    wait_until(&format!("{name} is held back by {by}"), || {
        overview = shaper.json(&format!("show {name} --interval 300ms"));
        let upload = &overview["directions"][1];
        let is_busy = ["passing", "dropping"].iter().any(|it| upload[it]["packets"] != 0);
        is_busy && upload["held_by"] == by
    });
    overview
}

#[test]
#[ignore = "needs root"]
fn it_names_the_level_that_holds_a_subscriber_back() {
    let pair = Pair::create();
    let shaper = host(&pair);
    flowing(&pair.sender, &[Frame::from_source(1).sized(1000)], || {
        once_held(&shaper, "ann", Json::Null);
        for pool in ["uplink", "town"] {
            shaper.ok(&format!("set {pool} --upload 100kbit"));
            let ann = once_held(&shaper, "ann", json!({"level": "pool", "name": pool}));
            assert_eq!(ann["directions"][0]["held_by"], Json::Null);
            assert_eq!([&ann["path"][0]["name"], &ann["path"][1]["name"]], ["town", "uplink"]);
            let by = if pool == "town" {
                json!({"level": "own_rate"})
            } else {
                json!({"level": "pool", "name": pool})
            };
            assert_eq!(once_held(&shaper, "town", by)["busiest"][0]["name"], "ann");
            assert_eq!(
                shaper.json("show bob --interval 50ms")["directions"][1]["held_by"],
                Json::Null
            );
            if pool == "town" {
                once_held(&shaper, "pool:uplink", Json::Null);
            }
            shaper.ok(&format!("set {pool} --upload 1gbit"));
        }
        shaper.ok("set ann --upload 100kbit");
        let upload =
            once_held(&shaper, "10.0.0.1", json!({"level": "own_rate"}))["directions"][1].take();
        assert!(
            upload["rate"] == "100 kbit/s" && upload["reasons"]["overflow"].as_u64() > Some(0),
            "{upload}"
        );
        shaper.ok("set ann --quota 1kB/month");
        assert_eq!(
            once_held(&shaper, "ann", json!({"level": "quota"}))["quotas"][0]["remaining"],
            0
        );
        shaper.ok("set ann --action drop");
        once_held(&shaper, "ann", json!({"level": "action"}));
    });
}

#[test]
#[ignore = "needs root"]
fn it_shows_the_flows_and_quotas_of_the_one_that_is_asked_for() {
    let pair = Pair::create();
    let shaper = host(&pair);
    let frames = [
        Frame::from_source(1).to_port(443).sized(1000),
        Frame::between("2001:db8:1::7", "2001:db8::2").sized(500),
        Frame { pppoe: true, ..Frame::from_source(1).to_port(22) },
        Frame::between("192.0.2.1", "10.0.0.1"),
        Frame::from_source(2).sized(1400),
    ];
    flowing(&pair.sender, &frames, || {
        let mut flows = Vec::new();
        wait_until("each flow is seen", || {
            let ann = shaper.json("show 2001:db8:1::9 --interval 300ms");
            let all = ann["sampled_flows"].as_array().unwrap().iter();
            flows = all
                .map(|it| {
                    format!("{} {} {}", it["direction"], it["key"]["src"], it["key"]["dport"])
                        .replace('"', "")
                })
                .collect();
            flows.len() >= 4
        });
        assert_eq!(
            flows,
            [
                "download 192.0.2.1 5000",
                "upload 10.0.0.1 443",
                "upload 2001:db8:1::7 5000",
                "upload 10.0.0.1 22"
            ]
        );
        let text = shaper.ok("show ann");
        for words in [
            "subscriber `ann`",
            "10.0.0.1, 2001:db8:1::/48",
            "upload 20 Mbit/s",
            "\nuplink ",
            "10.0.0.1:4000 → 192.0.2.2:443",
            "1.00 TB",
            "·█",
        ] {
            assert!(text.contains(words), "{words}: {text}");
        }
    });

    let wire = Wire::open(&pair.sender, "eth0");
    wire.repeat(&Frame::between("172.16.0.1", "192.0.2.2"), 2);
    wire.repeat(&Frame::between("172.16.0.2", "192.0.2.2"), 30);
    for (name, used) in [("office", vec![3000, 200]), ("172.16.0.1", vec![200])] {
        let office = shaper.request("GET", &format!("/v1/show?name={name}&interval=1ms"), "");
        let each = |list: &str, at: &str| {
            Vec::from_iter(
                office[list]
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|it| it.pointer(at).unwrap().as_u64().unwrap()),
            )
        };
        assert_eq!([&office["name"], &office["kind"]], ["office", "rule"]);
        assert_eq!([each("flows", "/passed/bytes"), each("quotas", "/used")], [used.clone(), used]);
    }
    shaper.ok("set ann --download 77mbit --for 1h");
    let [ann, bob] = ["ann", "bob"].map(|it| shaper.ok(&format!("show {it} --interval 1ms")));
    assert!(ann.contains("for a time: download 77 Mbit/s, for another"), "{ann}");
    assert!(!bob.contains("for a time"), "{bob}");
    shaper.fails("show anne", 2, &["did you mean `ann`"]);
    shaper.fails("show 10.0.0.3", 2, &["no subscriber has 10.0.0.3"]);
    shaper.fails("show 10.0.0.0/24", 2, &["several", "`ann`, `bob`"]);
    shaper.fails("show ann --interval 1h", 2, &["at most"]);
}

#[test]
#[ignore = "needs root"]
fn it_finds_a_caller_and_says_whose_figures_it_shows() {
    let pair = Pair::create();
    let mut shaper = shaper(&pair.receiver);
    shaper.start_with(
        "[[pool]]\nname = 'uplink'\nrate = '100kbit'
         [[pool]]\nname = 'mast'\nparent = 'uplink'\ndownload = '1gbit'\nupload = '1gbit'
         [[rule]]\nname = 'dns'\ndst = '10.0.0.9'\nrate = '1mbit'
         [[subscribers]]\nunlisted = '10.0.0.0/8'\nrate = '1gbit'\npool = 'mast'",
    );
    shaper.ok("subscriber add 1001 --addresses 10.0.0.0/28 --circuit-name Bakery");
    shaper.ok("subscriber add 1002 --addresses 10.0.0.4 --action drop");
    let show = |name: &str| shaper.json(&format!("show {name} --interval 1ms"));
    for name in ["1001", "Bakery", "10.0.0.0/28"] {
        assert_eq!([&show(name)["name"], &show(name)["circuit"]], ["1001", "Bakery"]);
    }
    assert_eq!(show("1002")["directions"][0]["held_by"]["level"], "action");
    assert_eq!(show("unlisted")["warnings"], json!([]));
    for (address, words) in [("10.0.0.9", "rule `dns`"), ("10.7.7.7", "is in no row")] {
        for report in [show(address), shaper.json(&format!("usage {address}"))] {
            assert!(report["warnings"].to_string().contains(words), "{report}");
        }
    }
    flowing(&pair.sender, &[Frame::from_source(1).sized(1000)], || {
        once_held(&shaper, "mast", json!({"level": "pool", "name": "uplink"}));
    });
    assert_eq!(show("uplink")["children"][0]["name"], "mast");
    assert_eq!(show("mast")["child_count"], 0);
    assert!(shaper.ok("show uplink --interval 1ms").contains("\nmast "));
    assert!(shaper.ok("show uplink --interval 1ms --top 0").contains("and 1 more"));
}

#[test]
#[ignore = "needs root"]
fn a_daemon_that_may_not_sample_says_so() {
    let pair = Pair::create();
    let mut shaper = shaper(&pair.receiver);
    let mut setpriv = shaper.tool("setpriv");
    setpriv
        .args(["--bounding-set=-net_raw", this_version()])
        .args("run eth0 --per all --rate 1mbit".split(' '));
    shaper.start_command(setpriv);
    let text = shaper.ok("show default --interval 1ms");
    assert!(text.contains("1 Mbit/s") && text.contains("needs CAP_NET_RAW"), "{text}");
}
