//! The dashboard and the alert rules, against a Prometheus that scrapes a daemon.

use std::{fs, process::Stdio};

use serde_json::Value as Json;
use shaper_lab::{
    frame::Frame,
    net::{Pair, Process},
    shaper::Shaper,
    steady::flowing,
    transfer::Connection,
    wait_until,
};

use crate::shaper;

const PACKAGING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging");
const DAEMON: &str = "127.0.0.1:9469";
/// It has something for each metric. Nothing listens for the fleet in the test's namespace.
const POLICY: &str = "[daemon]\nmetrics = '127.0.0.1:9469'
    [fleet]\nurl = 'amqp://127.0.0.1:5672'\nnode = 'edge'
    [[pool]]\nname = 'town'\ndownload = '1mbit'\nupload = '200kbit'
    [[pool]]\nname = 'queries'\nrate = '100pps'\ndefend = true
    [[rule]]\nname = 'dns'\ndport = 53\nper = 'src'\nrate = '10pps'\nquota = '1GB/day'\npool = 'queries'
    [[pool]]\nname = 'site'\nrate = '2mbit'
    [[rule]]\nname = 'tcp'\nproto = 'tcp'\ndirection = 'both'\nper = 'all'\npool = 'site'
    [[subscribers]]\nfile = 'plans.csv'\npool = 'town'";

/// `None` until Prometheus is ready.
fn ask(shaper: &Shaper, route: &str, parameter: &str) -> Option<Json> {
    let mut curl = shaper.tool("curl");
    curl.args([
        "-sG",
        "--data-urlencode",
        parameter,
        &format!("http://127.0.0.1:9090/api/v1/{route}"),
    ]);
    let mut answer: Json = serde_json::from_slice(&curl.output().unwrap().stdout).ok()?;
    assert_eq!(answer["status"], "success", "{parameter}: {answer}");
    Some(answer["data"].take())
}

fn list(json: &Json) -> &[Json] {
    json.as_array().map_or(&[], Vec::as_slice)
}

#[track_caller]
fn wait_for_numbers(shaper: &Shaper, query: &str) {
    wait_until(&format!("{query} gives numbers"), || {
        let data = ask(shaper, "query", &format!("query={query}")).unwrap_or_default();
        let is_number =
            |it: &Json| it["value"][1].as_str().unwrap().parse::<f64>().unwrap().is_finite();
        !list(&data["result"]).is_empty() && list(&data["result"]).iter().all(is_number)
    });
}

/// Each of its selectors, such as `shaper_bytes_total{verdict="passed"}`.
fn selectors(query: &str) -> impl Iterator<Item = &str> {
    query.match_indices("shaper_").map(|(start, _)| {
        let rest = &query[start..];
        let name = rest.find(|c: char| !c.is_ascii_lowercase() && c != '_').unwrap_or(rest.len());
        &rest[..if rest[name..].starts_with('{') { rest.find('}').unwrap() + 1 } else { name }]
    })
}

#[test]
#[ignore = "needs root"]
fn each_query_of_the_dashboard_and_the_alerts_finds_its_series() {
    let pair = Pair::create();
    let mut shaper = shaper(&pair.receiver);
    shaper.write(
        "plans.csv",
        "name,addresses,download,upload\nann,10.0.0.1,9mbit,9mbit\nbob,10.0.0.2,9mbit,9mbit\n",
    );
    shaper.start_with(POLICY);
    let scrapes = format!("[{{job_name: shaper, static_configs: [{{targets: ['{DAEMON}']}}]}}]");
    let global = "{scrape_interval: 1s, evaluation_interval: 1s}";
    shaper.write(
        "prometheus.yml",
        format!(
            "global: {global}\nrule_files: ['{PACKAGING}/alerts.yml']\nscrape_configs: {scrapes}"
        ),
    );
    let flags = [
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=tsdb",
        "--web.listen-address=127.0.0.1:9090",
    ];
    let _prometheus = Process::spawn(shaper.tool("prometheus").args(flags).stderr(Stdio::null()));

    let dashboard: Json =
        serde_json::from_slice(&fs::read(format!("{PACKAGING}/dashboard.json")).unwrap()).unwrap();
    let frames = [
        Frame::from_source(1).sized(500),
        Frame::from_source(2).sized(500),
        Frame::default().to_port(53),
    ];
    let [client, server] = ["192.0.2.2", "192.0.2.1"].map(|it| it.parse().unwrap());
    let _download = Connection::open((&pair.receiver, client), (&pair.sender, server)).download();
    flowing(&pair.sender, &frames, || {
        let panels = list(&dashboard["panels"]).iter().filter(|it| it["type"] != "row");
        assert!(panels.clone().count() > 10);
        for panel in panels {
            assert!(!list(&panel["targets"]).is_empty(), "{panel}");
            for target in list(&panel["targets"]) {
                let query = target["expr"].as_str().unwrap();
                let query = query.replace("$instance", DAEMON).replace("$__rate_interval", "1m");
                selectors(&query).chain([&*query]).for_each(|it| wait_for_numbers(&shaper, it));
                // Each label of the legend is one that the answer has.
                let legend = target["legendFormat"].as_str().unwrap();
                for label in legend.split("{{").skip(1).map(|it| it.split_once("}}").unwrap().0) {
                    wait_for_numbers(
                        &shaper,
                        &format!(r#"({query}) and on ({label}) {{job="shaper", {label}!=""}}"#),
                    );
                }
            }
        }

        let variable = dashboard["templating"]["list"][1]["query"].as_str().unwrap();
        let (metric, label) =
            variable["label_values(".len()..variable.len() - 1].split_once(", ").unwrap();
        let values = ask(&shaper, &format!("label/{label}/values"), &format!("match[]={metric}"));
        assert_eq!(list(&values.unwrap()), [DAEMON]);

        let rules = || ask(&shaper, "rules", "type=alert").unwrap()["groups"][0]["rules"].take();
        let written = fs::read_to_string(format!("{PACKAGING}/alerts.yml")).unwrap();
        assert_eq!(list(&rules()).len(), written.matches("- alert:").count());
        for rule in list(&rules()) {
            selectors(rule["query"].as_str().unwrap()).for_each(|it| wait_for_numbers(&shaper, it));
        }
        wait_until("each rule has run, and those that this traffic is about hold", || {
            let rules = rules();
            let holds = |name: &&str| {
                list(&rules).iter().any(|it| it["name"] == *name && it["state"] == "pending")
            };
            list(&rules).iter().all(|it| it["health"] == "ok")
                && ["ShaperDropsMostPackets", "ShaperCutOffFromFleet"].iter().all(holds)
        });
    });
}
