//! Each screen in a real browser, with real traffic. The screenshots are left in `target/tmp/web`.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::Path,
    process::Stdio,
};

use nix::sys::signal::SIGINT;
use serde_json::{Value as Json, json};
use shaper_lab::{
    browser::{Browser, key},
    containers::{Pod, Runtime},
    net::{Namespace, Pair},
    traffic::Udp,
    wait_until,
};

use super::SITE;

const SCREENSHOTS: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/web");

/// Looks at the screen on a desktop in both schemes, and on a phone, where it must fit the width.
#[track_caller]
fn look(browser: &Browser, name: &str) {
    fs::create_dir_all(SCREENSHOTS).unwrap();
    wait_until("all has loaded", || !browser.text("main").to_lowercase().contains("loading"));
    let mut backgrounds = Vec::new();
    for (device, width, scheme) in
        [("phone", 375, "light"), ("dark", 1280, "dark"), ("light", 1280, "light")]
    {
        browser.prefer(scheme);
        browser.resize(width, 700);
        browser.resize(
            width,
            browser.run("return document.documentElement.scrollHeight").as_u64().unwrap() as u32,
        );
        let fits = "const { scrollWidth, clientWidth } = document.documentElement; return scrollWidth <= clientWidth";
        fs::write(
            Path::new(SCREENSHOTS).join(format!("{name}-{device}.png")),
            browser.screenshot(),
        )
        .unwrap();
        assert_eq!(browser.run(fits), true, "{name} on {device}");
        backgrounds.push(browser.run("return getComputedStyle(document.body).backgroundColor"));
    }
    assert_ne!(backgrounds[1], backgrounds[2]);
    let text = browser.text("body");
    assert!(
        !["undefined", "NaN", "null", "[object", "Infinity"].iter().any(|it| text.contains(it)),
        "{text}"
    );
    assert_eq!(browser.errors(), [""; 0]);
}

/// A stall of the machine may have put another there when the rows were ranked.
fn ranks_first(browser: &Browser, name: &str) {
    wait_until(name, || {
        browser.click("Rank again");
        browser.text("tbody tr:first-child td:first-child").contains(name)
    });
}

#[test]
#[ignore = "needs root and a quiet machine"]
fn the_demo_has_an_answer_on_each_screen() {
    let host = Namespace::create();
    let (browser, mut shaper) = (Browser::open(&host), crate::shaper(&host));
    let mut command = shaper.command("demo --web --json");
    command.stdout(Stdio::piped());
    shaper.spawn(command);
    let stdout = shaper.daemon.as_mut().unwrap().0.stdout.take().unwrap();
    let welcome: Json =
        serde_json::from_str(&BufReader::new(stdout).lines().next().unwrap().unwrap()).unwrap();
    let site = welcome["url"].as_str().unwrap().split("/login").next().unwrap();
    browser.go(site);
    look(&browser, "login");
    browser.go(welcome["url"].as_str().unwrap());
    browser.expect("main", &["An attack has flooded pool servers", "Subscribers 12"]);
    browser.expect(".notice", &["full: hill-mast"]);
    browser.expect("main", &["Latest attacks", "sport 53"]);
    look(&browser, "overview");

    for (text, name, words) in [
        ("mill", "wifi", "held back by their own side"),
        ("100.64.0.21", "mast", "held back by pool hill-mast, which is full"),
        ("02:00:5e:10:00:12", "plan", "held back by their plan of 12 Mbit/s"),
        ("station road 9", "idle", "it is idle"),
        ("hill-mast", "pool", "held back by its own rate"),
        ("portal", "rule", "portal"),
    ] {
        browser.fill("Search", &format!("{text}{}", key::ENTER));
        browser.expect(".answer", &[words]);
        look(&browser, name);
    }
    browser.go(&format!("{site}/show?name=c1030"));
    browser.expect(
        "main",
        &["Near: their own side", "lake-mast", "uplink", "198.18.0.1:443", "five minutes"],
    );
    browser.run("document.querySelector('figure').focus()");
    browser.press(key::LEFT);
    wait_until("a value is read out", || browser.text("figure:focus figcaption").contains(':'));
    browser.click("Year");
    browser.go(&browser.url());
    browser.expect("main", &["the mean of a day"]);

    browser.click("Network");
    browser.expect("tbody", &["uplink", "hill-mast", "Full", "lake-mast", "peak"]);
    look(&browser, "network");
    browser.click("Pool");
    browser.expect(".branch a", &["servers uplink hill-mast lake-mast town"]);
    browser.click("3 pools below uplink");
    wait_until("it is folded", || !browser.text("tbody").contains("mast"));

    browser.click("Worst first");
    ranks_first(&browser, "Old mill");
    look(&browser, "worst");
    browser.click("Pools");
    ranks_first(&browser, "-mast");

    browser.click("Attacks and bans");
    browser.expect("main", &["198.18.0.2", "sport 53", "Nobody is banned"]);
    look(&browser, "attacks");
    browser.go(&format!("{site}/attacks/1"));
    browser.expect("main", &["It flooded pool servers", "port 53", "198.18.0.2"]);
    look(&browser, "attack");
    browser.click("Download the sample");
    shaper.write("sample.pcap", browser.download("attack-1.pcap"));
    assert!(shaper.ok("simulate sample.pcap --rate 1pps --per dst").contains("198.18.0.2"));

    browser.go(&format!("{site}/show?name=c1012"));
    browser.click("Boost");
    browser.click("Preview");
    browser.expect("dialog", &["24 Mbit/s"]);
    look(&browser, "boost");
    browser.click("Apply");
    browser.expect(".answer", &["plan of 24 Mbit/s"]);
    browser.click("Changes");
    browser.expect("main", &["c1012", "link-"]);
    look(&browser, "changes");

    assert!(shaper.stop(SIGINT).success(), "{}", shaper.log());
    assert_eq!(host.run("ip -brief link").lines().count(), 1);
}

#[test]
#[ignore = "needs root"]
fn rows_hold_still_until_they_are_ranked_again() {
    let pair = Pair::create();
    let (mut shaper, browser) = (crate::shaper(&pair.receiver), Browser::open(&pair.receiver));
    let rule = |name: &str, port: u16| {
        format!("[[rule]]\nname = '{name}'\ndport = {port}\nrate = '1/hour'\ncapacity = 1\n")
    };
    shaper.start_with(
        &[rule("first", 5001), rule("second", 5002), "[daemon]\nweb = '127.0.0.1:8080'".into()]
            .concat(),
    );
    browser.go(shaper.ok("web").trim());
    browser.go(&format!("{SITE}/worst?by=drops"));
    browser.expect("main", &["Nothing was dropped"]);
    let [first, second] = [5001, 5002]
        .map(|port| Udp::new(&pair.sender, &pair.receiver, &format!("192.0.2.2:{port}")));
    let send_until = |udp: &Udp, selector: &str, words: &str| {
        wait_until(words, || {
            udp.send(0, 100);
            browser.text(selector).contains(words)
        });
    };
    send_until(&first, "tbody", "first");
    send_until(&second, "tbody s", "%");
    assert!(browser.text("main").contains("The order has changed"));
    assert_eq!(browser.text("tbody a"), "first");
    wait_until("it is ranked again", || {
        second.send(0, 100);
        browser.run("document.querySelector('button.small')?.click()");
        browser.text("tbody a") == "second"
    });
}

#[test]
#[ignore = "needs root"]
fn it_fits_a_server_and_a_host_of_containers() {
    let pair = Pair::create();
    let (mut shaper, browser) = (crate::shaper(&pair.receiver), Browser::open(&pair.receiver));
    shaper.start("eth0 --per src --rate 100pps --web 127.0.0.1:8080");
    let udp = Udp::new(&pair.sender, &pair.receiver, "192.0.2.2:5000");
    (0..100).for_each(|number| udp.send(number, 100));
    browser.go(shaper.ok("web").trim());
    browser.expect("main", &["All is well", "eth0", "Last 24 hours of default"]);
    assert!(!["Subscribers", "pools"].iter().any(|it| browser.text("main").contains(it)));
    look(&browser, "server");
    browser.click("default");
    browser.expect("main", &["src 192.0.2.1", "for each bucket"]);
    browser.click("Network");
    browser.expect("main", &["This policy has no pools"]);

    let mut runtime = Runtime::new(&shaper);
    runtime.configure("1.0.0", json!({"type": "shaper"}));
    let pod = Pod::new("shop", json!({"ingressRate": 10_000_000, "ingressBurst": 8_000_000}));
    runtime.add(&pod);
    browser.fill("Search", "shop");
    browser.expect("#results", &["container"]);
    browser.press(key::ENTER);
    browser.expect("main", &["container", "10 Mbit/s", "Nothing holds"]);
    assert_eq!(browser.text("main > .row button"), "Export a month");
    look(&browser, "container");
}
