//! How soon the web page shows in a real browser, and what open pages cost the daemon.

use std::{
    fs,
    thread::sleep,
    time::{Duration, Instant},
};

use nix::unistd::{SysconfVar, sysconf};
use serde_json::json;
use shaper_lab::{
    browser::Browser,
    isp::{self, Isp},
    net::Pair,
    shaper::Shaper,
    traffic::Wire,
};

use crate::{Bench, median, percentile, quality::connect_each, table};

const SITE: &str = "127.0.0.1:8080";
const ROUNDS: usize = 9;
const PAGES: usize = 20;
const WATCHED: Duration = Duration::from_secs(30);

/// Each with its path, and with what is there once it has its figures.
const SCREENS: [(&str, &str, &str); 7] = [
    ("Overview", "/", "main:has(.tiles):has(.meter)"),
    ("a subscriber", "/show?name=cN", ".answer"),
    ("a pool", "/show?name=pool:node-3", ".answer"),
    ("Network", "/network", ".tree"),
    ("Worst first", "/worst", ".steady"),
    ("Attacks and bans", "/attacks", "main:has(.card):not(:has([aria-busy]))"),
    ("Changes", "/changes", "main:has(table):not(:has([aria-busy]))"),
];

/// Defines `shown`, which gives the time of the first frame in which a selector fits.
const TIMER: &str = "window.shown = (selector) => new Promise((done) => {
    const look = () => document.querySelector(selector) ? done(performance.now()) : requestAnimationFrame(look);
    requestAnimationFrame(look);
});";

pub fn screens_and_cost(bench: &Bench) {
    let subscribers = bench.number("subscribers").unwrap_or(100_000) as u32;
    let pair = Pair::create();
    let mut shaper = bench.shaper(&pair.receiver);
    Isp { subscribers, nodes: 500, bottlenecks: Vec::new() }.write(&shaper, 0);
    shaper.write_policy(isp::SECTION);
    shaper.start(&format!("--config policy.toml --web {SITE}"));
    shaper.ok("set c7 --download 9mbit --for 1h");
    shaper.ok("ban 203.0.113.9");
    let (wire, browser) = (Wire::open(&pair.sender, "eth0"), Browser::open(&pair.receiver));
    let without_pages = busy_percent(&shaper);
    browser.go(shaper.ok("web").trim());

    let rows = SCREENS.map(|(name, path, selector)| {
        // Measurements age, and a list of nobody would be quick.
        connect_each(&wire, subscribers);
        let path = |round: usize| path.replace('N', &round.to_string());
        let clicked = (0..ROUNDS).map(|round| after_a_click(&browser, &path(round), selector));
        let clicked = spread(clicked.collect());
        let loaded = (0..ROUNDS).map(|round| after_a_load(&browser, &path(round), selector));
        format!("{name}|{clicked}|{}", spread(loaded.collect()))
    });
    let title = format!(
        "{subscribers} subscribers: ms until it shows; the median and the slowest of {ROUNDS}"
    );
    table(&title, "screen|after a click|after a fresh load", rows);

    let rows =
        ["unit 4711", "c", "100.64.17", "100.65.0.2", "2001:db8:1:a", "nobody"].map(|text| {
            format!(
                "{text}|{}",
                spread((0..ROUNDS).map(|_| after_typing(&browser, text)).collect())
            )
        });
    table("The same for a search", "text|after the key", rows);

    for page in 0..PAGES {
        browser.go(&format!(
            "http://{SITE}{}",
            SCREENS[page % SCREENS.len()].1.replace('N', &page.to_string())
        ));
        assert_eq!(browser.run("return document.hidden"), false);
        browser.new_window();
    }
    connect_each(&wire, subscribers);
    let row = format!("{without_pages:.1}|{:.1}", busy_percent(&shaper));
    table("The daemon, in % of a core", &format!("no page|{PAGES} pages, over all screens"), [row]);
}

fn spread(times: Vec<f64>) -> String {
    format!("{:.0}, {:.0}", median(times.clone()), percentile(99, times))
}

fn after_a_click(browser: &Browser, path: &str, selector: &str) -> f64 {
    // From a screen that asks for nothing, once the last one's requests are over.
    browser.go(&format!("http://{SITE}/show"));
    sleep(Duration::from_millis(1200));
    let script = format!(
        "{TIMER} const link = document.body.appendChild(document.createElement('a'));
        link.href = '{path}';
        const start = performance.now();
        link.click();
        return shown('{selector}').then((end) => end - start);"
    );
    browser.run(&script).as_f64().unwrap()
}

fn after_a_load(browser: &Browser, path: &str, selector: &str) -> f64 {
    browser.go(&format!("http://{SITE}/show"));
    sleep(Duration::from_millis(1200));
    let source = format!("{TIMER} window.first = shown('{selector}');");
    let added =
        browser.devtools("Page.addScriptToEvaluateOnNewDocument", json!({"source": source}));
    browser.go(&format!("http://{SITE}{path}"));
    let time = browser.run("return first").as_f64().unwrap();
    browser.devtools("Page.removeScriptToEvaluateOnNewDocument", added);
    time
}

fn after_typing(browser: &Browser, text: &str) -> f64 {
    browser.go(&format!("http://{SITE}/show"));
    browser.fill("Search", "");
    let script = format!(
        "{TIMER} const start = performance.now();
        search.focus();
        search.value = '{text}';
        search.dispatchEvent(new Event('input'));
        return shown('.results:not([hidden])').then((end) => end - start);"
    );
    browser.run(&script).as_f64().unwrap()
}

/// With the threads that have ended meanwhile.
fn busy_percent(shaper: &Shaper) -> f64 {
    let ticks = || {
        let stat = fs::read_to_string(format!("/proc/{}/stat", shaper.pid())).unwrap();
        stat.split(' ').skip(13).take(2).map(|it| it.parse::<f64>().unwrap()).sum::<f64>()
    };
    sleep(Duration::from_secs(3));
    let (start, before) = (Instant::now(), ticks());
    sleep(WATCHED);
    let ticks_per_second = sysconf(SysconfVar::CLK_TCK).unwrap().unwrap() as f64;
    100.0 * (ticks() - before) / ticks_per_second / start.elapsed().as_secs_f64()
}
