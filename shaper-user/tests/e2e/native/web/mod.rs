//! The web page and its API, on a real daemon.

mod access;
mod changes;
mod screens;
mod transport;

use shaper_lab::{
    browser::Browser,
    http::{self, Answer},
    net::Pair,
    shaper::Shaper,
};

const ADDRESS: &str = "127.0.0.1:8080";
const SITE: &str = "http://127.0.0.1:8080";
const RUN: &str = "--config policy.toml --web 127.0.0.1:8080";

const POLICY: &str = "
    [[plan]]\nname = 'home'\ndownload = '50mbit'\nupload = '10mbit'\nquota = '1GB/month'
    [[plan]]\nname = 'pro'\ndownload = '300mbit'\nupload = '300mbit'
    [[pool]]\nname = 'mast'\ndownload = '1gbit'\nupload = '1gbit'
    [[rule]]\nname = 'dns'\nsrc = '198.51.100.7'\nrate = '100pps'\nquota = '1GB/day'\nper = 'all'
    [[subscribers]]\nfile = 'plans.csv'\nplan = 'home'\npool = 'mast'
    unlisted = '100.65.0.0/16'\nunlisted_download = '1mbit'\nunlisted_upload = '1mbit'";
const ROWS: &str = "name,addresses,circuit name,mac
ann,192.0.2.1,Ann's bakery,02:00:5e:aa:bb:cc
bob,100.64.0.2,Bob's garage,
";

fn started(pair: &Pair) -> Shaper<'_> {
    let mut shaper = crate::shaper(&pair.receiver);
    shaper.write("plans.csv", ROWS);
    shaper.write_policy(POLICY);
    shaper.start(RUN);
    shaper
}

/// Its name is that of its role.
fn token(shaper: &Shaper, role: &str) -> String {
    shaper.json(&format!("token add {role} --role {role}"))["token"].as_str().unwrap().into()
}

/// `line` has a method, a target and maybe a body.
fn send(shaper: &Shaper, line: &str, headers: &[(&str, &str)]) -> Answer {
    let mut words = line.splitn(3, ' ');
    let [method, target, body] = [(); 3].map(|()| words.next().unwrap_or_default());
    http::request(shaper.namespace, method, &format!("{SITE}{target}"), headers, body).unwrap()
}

fn ask(shaper: &Shaper, token: &str, line: &str) -> Answer {
    send(shaper, line, &[("authorization", &format!("Bearer {token}"))])
}

fn log_in(browser: &Browser, token: &str) {
    browser.fill("Token", token);
    browser.click("Log in");
    browser.expect("header", &["Log out"]);
}
