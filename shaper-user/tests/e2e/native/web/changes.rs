//! What each role does from the page, in a real browser.

use nix::sys::signal::{SIGCONT, SIGSTOP, SIGTERM};
use serde_json::json;
use shaper_lab::{
    browser::{Browser, key},
    net::Pair,
    shaper::Shaper,
    traffic::Udp,
};

use super::{RUN, SITE, log_in, started, token};

/// Checks that the preview has `words` and changes nothing, and then makes the change.
#[track_caller]
fn apply(browser: &Browser, shaper: &Shaper, words: &[&str]) {
    let state = || {
        [
            shaper.ok("config"),
            shaper.ok("changes"),
            shaper.ok("quota show"),
            shaper.json("bans")["ban_count"].to_string(),
        ]
    };
    let before = state();
    browser.click("Preview");
    browser.expect("dialog", &[&["Nothing has changed yet"], words].concat());
    assert_eq!(state(), before);
    browser.click("Apply");
    shaper_lab::wait_until("the dialog closes", || browser.text("dialog").is_empty());
    browser.expect("#toast", &[&["Done"], words].concat());
    assert_ne!(state(), before);
}

#[test]
#[ignore = "needs root"]
fn support_finds_a_caller_and_sees_each_change_before_it_is_made() {
    let pair = Pair::create();
    let (shaper, browser) = (started(&pair), Browser::open(&pair.receiver));
    Udp::new(&pair.sender, &pair.receiver, "192.0.2.2:5000").send(0, 1000);
    browser.go(SITE);
    log_in(&browser, &token(&shaper, "support"));
    for text in ["BAKER", "192.0.2", "5E-AA-BB"] {
        browser.fill("Search", text);
        browser.expect("#results", &["Ann's bakery"]);
        browser.fill("Search", "nobody");
        browser.expect(".results", &["No subscriber, rule or pool fits"]);
    }
    browser.fill("Search", "bakery");
    browser.click("Ann's bakery");
    browser
        .expect("main", &["Nothing holds ann back", "Plan home", "50 Mbit/s", "mast", "of 1 GB"]);
    let ann = || shaper.json("subscriber list ann")["subscribers"][0].take();

    browser.click("Boost");
    browser.fill("Download", "fast");
    browser.click("Preview");
    browser.expect("dialog", &["fast"]);
    browser.fill("Download", "80mbit");
    apply(&browser, &shaper, &["80 Mbit/s", "20 Mbit/s", "lasts for"]);
    assert!(ann()["download"] == "80 Mbit/s" && ann()["seconds_left"].as_f64() > Some(3000.0));
    browser.expect("main", &["ends in"]);
    browser.click("Grant quota");
    browser.fill("How much", "2GB");
    apply(&browser, &shaper, &["granted 2 GB", "that leaves 3 GB"]);
    browser.expect("main", &["of 3 GB"]);
    browser.click("Change plan");
    browser.choose("Plan", "pro");
    apply(&browser, &shaper, &["pro"]);
    assert_eq!(ann()["plan"], "pro");
    browser.click("Suspend");
    apply(&browser, &shaper, &["suspended"]);
    browser.expect("main", &["held back by their suspension"]);
    browser.click("Resume");
    apply(&browser, &shaper, &["suspended"]);
    assert_eq!(ann()["suspended"], false);

    browser.click("Export a month");
    let month = browser.run("return document.querySelector('select').value");
    browser.click("Download");
    let file = browser.download(&format!("ann-{}.csv", month.as_str().unwrap()));
    assert_eq!(
        file,
        shaper.ok(&format!("usage ann --csv --month {}", month.as_str().unwrap())).as_bytes()
    );

    browser.click("Attacks and bans");
    browser.click("Ban an address");
    browser.fill("Addresses", "203.0.113.9, 203.0.113.64/26");
    browser.fill("Reason", "scans");
    apply(&browser, &shaper, &["203.0.113.64/26", "scans"]);
    browser.fill("Address or prefix", &format!("203.0.113.70{}", key::ENTER));
    shaper_lab::wait_until("one ban is listed", || {
        browser.text("tbody").matches("scans").count() == 1
    });
    shaper.ok("ban 203.0.113.0/24");
    browser.click("Unban");
    browser.expect(
        "dialog",
        &["unbanned 203.0.113.64/26", "still banned, as a part of 203.0.113.0/24"],
    );
    shaper.ok("unban 203.0.113.0/24");
    assert_eq!(shaper.json("bans")["ban_count"], 2);
    browser.click("Apply");
    browser.expect("main", &["203.0.113.70 is not banned"]);

    browser.click("Changes");
    browser.expect("main", &["download 80", "support Unbanned", "support Granted 2 GB", "root"]);
    browser.go(&format!("{SITE}/show?name=pool:mast"));
    browser.expect("main", &["Export a month"]);
    assert!(!browser.text("main").contains("Change rate"));
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
#[ignore = "needs root"]
fn a_viewer_is_offered_no_change_and_an_admin_needs_only_a_keyboard() {
    let pair = Pair::create();
    let (shaper, browser) = (started(&pair), Browser::open(&pair.receiver));
    shaper.ok("ban 203.0.113.9");
    browser.go(&format!("{SITE}/show?name=ann"));
    browser.fill("Token", &format!("wrong{}", key::ENTER));
    browser.expect("form", &["token is wrong"]);
    log_in(&browser, &token(&shaper, "view"));
    browser.expect("main", &["Ann's bakery"]);
    assert_eq!(browser.text("main > .row button"), "Export a month");
    browser.click("Attacks and bans");
    browser.expect("main", &["203.0.113.9", "No attack"]);
    assert_eq!(browser.text("main button:not(.choice *)"), "Find");
    browser.click("Log out");
    browser.expect("h1", &["Log in"]);

    browser.go(shaper.ok("web").trim());
    browser.expect("main", &["All is well"]);
    browser.press("/a");
    browser.expect("#results", &["mast", "Ann's", "Bob's"]);
    browser.press(&[key::DOWN, key::DOWN, key::ENTER].concat());
    browser.expect("h1", &["Bob's garage"]);
    browser.press(&["/mast", key::ENTER].concat());
    browser.expect("main", &["Change rate"]);
    browser.press(&[key::TAB, key::ENTER].concat());
    browser.expect("dialog", &["Boost mast"]);
    browser.press(key::ESCAPE);
    browser.press(&[key::TAB, key::ENTER].concat());
    browser.expect("dialog", &["Change mast"]);
    browser.press(&["2gbit", key::ENTER].concat());
    browser.expect("dialog", &["Nothing has changed yet"]);
    // An edit takes the preview back, so Enter cannot apply what nobody has seen.
    browser.press(&[key::TAB, "3gbit", key::ENTER].concat());
    browser.expect("dialog", &["Nothing has changed yet", "3 Gbit/s"]);
    browser.press(key::ENTER);
    browser.expect("main dl", &["2 Gbit/s", "3 Gbit/s"]);
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
#[ignore = "needs root"]
fn a_pool_with_a_plain_rate_changes_only_on_the_side_that_is_edited() {
    let pair = Pair::create();
    let (mut shaper, browser) = (crate::shaper(&pair.receiver), Browser::open(&pair.receiver));
    shaper.start_with(
        "[[pool]]\nname = 'line'\nrate = '10mbit'\n[[rule]]\nname = 'all'\npool = 'line'\ndirection = 'both'
        [daemon]\nweb = '127.0.0.1:8080'",
    );
    browser.go(shaper.ok("web").trim());
    browser.go(&format!("{SITE}/show?name=pool:line"));
    for (side, rate, expected) in [("Ingress", "20mbit", [20, 10]), ("Egress", "5mbit", [20, 5])] {
        browser.click("Change rate");
        browser.fill(side, rate);
        apply(&browser, &shaper, &["line"]);
        let plan = shaper.json("show pool:line")["plan"].take();
        let expected = expected.map(|it| json!(format!("{it} Mbit/s")));
        assert_eq!([&plan["rate"], &plan["egress_rate"]], expected.each_ref());
    }
}

#[test]
#[ignore = "needs root"]
fn names_stay_text_and_another_site_cannot_act() {
    const NAME: &str = "<img src=x onerror=document.title=1>/../&\"'";
    let pair = Pair::create();
    let (mut shaper, browser) = (crate::shaper(&pair.receiver), Browser::open(&pair.receiver));
    let section = format!(
        "[[subscriber]]\nname = {0}\ncircuit_name = {0}\naddresses = '100.64.0.1'\nrate = '1mbit'",
        json!(NAME)
    );
    shaper.start_with(&format!(
        "{section}\n[daemon]\nweb = '127.0.0.1:8080'\nmetrics = '127.0.0.1:9469'"
    ));
    shaper.request(
        "POST",
        "/v1/bans",
        &json!({"addresses": ["203.0.113.9"], "reason": NAME}).to_string(),
    );
    browser.go(shaper.ok("web").trim());
    browser.fill("Search", "<img");
    browser.click(NAME);
    browser.expect("h1", &[NAME]);
    browser.click("Boost");
    apply(&browser, &shaper, &[NAME]);
    for screen in ["Changes", "Attacks and bans"] {
        browser.click(screen);
        browser.expect("tbody", &[NAME]);
        assert_eq!(browser.run("return document.images.length"), 1);
    }
    assert_eq!(browser.errors(), [""; 0]);

    // Another port of the same host gets the cookie sent along.
    browser.go("http://127.0.0.1:9469/metrics");
    let body = json!(json!({"all": true}).to_string());
    let options =
        format!("{{method: 'POST', mode: 'no-cors', credentials: 'include', body: {body}}}");
    assert_eq!(
        browser
            .run(&format!("return fetch('{SITE}/v1/bans/lift', {options}).then((it) => it.type)")),
        "opaque"
    );
    assert_eq!(shaper.json("bans")["ban_count"], 1);
}

#[test]
#[ignore = "needs root"]
fn it_says_when_the_daemon_is_gone_and_recovers_by_itself() {
    let pair = Pair::create();
    let (mut shaper, browser) = (started(&pair), Browser::open(&pair.receiver));
    browser.go(&format!("{SITE}/changes?text=bob"));
    log_in(&browser, &token(&shaper, "view"));
    browser.expect("main", &["No change is set to end", "No such change"]);
    shaper.ok("set bob --upload 3mbit");
    shaper.stop(SIGTERM);
    browser.expect("#banner", &["The daemon does not answer", "keeps trying"]);
    shaper.start(RUN);
    shaper.ok("set bob --download 4mbit --for 1h");
    browser.expect("main", &["3 Mbit/s", "4 Mbit/s", "in 1 h"]);
    shaper_lab::wait_until("the banner goes", || browser.text("#banner").is_empty());

    shaper.daemon.as_ref().unwrap().signal(SIGSTOP);
    browser.click("Network");
    browser.expect("body", &["The daemon does not answer", "Loading"]);
    shaper.daemon.as_ref().unwrap().signal(SIGCONT);
    browser.expect("tbody", &["mast"]);

    shaper.write("plans.csv", "name,addresses\nann,oops");
    shaper.fails("apply policy.toml", 2, &["oops"]);
    browser.click("Overview");
    browser.expect("main", &["1 thing needs a look", "Refused", "oops"]);
    browser.go(&format!("{SITE}/show?name=nobody"));
    browser.expect("main", &["No subscriber, rule or pool is named nobody"]);
    shaper.ok("token remove view");
    browser.expect("h1", &["Log in"]);
    assert_eq!(browser.errors(), [""; 0]);
}
