//! TLS, proxies, and clients that guess or dawdle.

use std::{io::Write, net::TcpStream};

use nix::sys::signal::SIGTERM;
use shaper_lab::{
    net::{Pair, stdout_of},
    shaper::Shaper,
    wait_until,
};

use super::{ADDRESS, SITE, ask, send, started, token};

fn make_certificate(shaper: &Shaper, name: &str) {
    let line = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} \
         -addext subjectAltName=IP:192.0.2.2 -keyout {name}.key -out {name}.pem"
    );
    stdout_of(shaper.tool("openssl").args(line.split_whitespace()).output().unwrap());
}

#[test]
#[ignore = "needs root"]
fn beyond_loopback_it_takes_tls_or_a_named_proxy() {
    let pair = Pair::create();
    let mut shaper = crate::shaper(&pair.receiver);
    ["a", "b"].iter().for_each(|name| make_certificate(&shaper, name));
    for (flags, status, words) in [
        ("", 2, "plain HTTP"),
        ("--web-certificate a.pem", 2, "needs both"),
        ("--web-certificate a.pem --web-key b.key", 1, "cannot use the key"),
        ("--web-certificate a.key --web-key a.key", 1, "no certificate"),
        ("--web-certificate c.pem --web-key a.key", 1, "cannot read c.pem"),
    ] {
        shaper.fails(
            &format!("run eth0 --rate 1mbit --web 0.0.0.0:8080 {flags}"),
            status,
            &[words],
        );
    }
    shaper.write_policy("[daemon]\nweb = '192.0.2.2:8443'");
    shaper.fails("check policy.toml", 2, &["policy.toml:4", "plain HTTP"]);

    shaper.start("eth0 --rate 1mbit");
    shaper.fails("web", 2, &["serves no page"]);
    assert_eq!(pair.receiver.run("ss -Hltn"), "");
    let secret = token(&shaper, "view");
    shaper.stop(SIGTERM);
    shaper.start("eth0 --rate 1mbit --web 0.0.0.0:8080 --web-proxy https://shaper.example");
    let link = shaper.ok("web").trim().strip_prefix("https://shaper.example").unwrap().to_owned();
    assert!(send(&shaper, &format!("GET {link}"), &[]).header("set-cookie").contains("Secure"));
    shaper.stop(SIGTERM);

    shaper.start_with(
        "[daemon]\nweb = '192.0.2.2:8443'\nweb_certificate = 'a.pem'\nweb_key = 'a.key'",
    );
    let is_served_with = |certificate: &str| {
        let mut curl = pair.sender.command("curl");
        curl.args(["--silent", "--fail", "--noproxy", "*", "--oauth2-bearer", &secret, "--cacert"]);
        let answer =
            curl.arg(shaper.path(certificate)).arg("https://192.0.2.2:8443/v1/status").output();
        answer.unwrap().status.success()
    };
    assert!(is_served_with("a.pem") && !is_served_with("b.pem"));
    std::fs::copy(shaper.path("b.key"), shaper.path("a.key")).unwrap();
    wait_until("status tells of it", || {
        shaper.ok("status").contains("keeps its earlier certificate")
    });
    assert!(is_served_with("a.pem"));
    std::fs::copy(shaper.path("b.pem"), shaper.path("a.pem")).unwrap();
    wait_until("it is renewed", || {
        is_served_with("b.pem") && !shaper.ok("status").contains("FAILED")
    });
    shaper.write_policy("");
    shaper.fails("apply policy.toml", 2, &["web cannot change while the daemon runs"]);
}

#[test]
#[ignore = "needs root"]
fn guesses_and_idle_connections_keep_nobody_out() {
    shaper_lab::allow_many_files();
    let pair = Pair::create();
    let shaper = started(&pair);
    let secret = token(&shaper, "support");
    let guesses =
        Vec::from_iter((0..30).map(|it| ask(&shaper, &format!("{it}"), "GET /v1/status").status));
    assert_eq!(guesses, [&[401; 10][..], &[429; 20]].concat());
    let form = send(&shaper, "POST /login token=wrong", &[("origin", SITE)]);
    assert_eq!((form.status, form.header("retry-after")), (429, "60"));

    let starts = [
        "",
        "GET /v1/sta",
        "POST /login HTTP/1.1\r\nsec-fetch-site: same-origin\r\ncontent-length: 99\r\n\r\nto",
    ];
    let dawdle = |start: &&str| {
        let mut stream = TcpStream::connect(ADDRESS).unwrap();
        stream.write_all(start.as_bytes()).ok();
        stream
    };
    let _idle =
        pair.receiver.within(|| Vec::from_iter(starts.iter().cycle().take(1500).map(dawdle)));
    assert_eq!(ask(&shaper, &secret, r#"PATCH /v1/rules/ann {"upload": "1mbit"}"#).status, 200);
    assert_eq!(
        send(&shaper, &format!("POST /login token={secret}"), &[("origin", SITE)]).status,
        303
    );
    shaper.ok("set ann --upload 2mbit");
    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", shaper.pid())).unwrap().count();
    assert!(descriptors() < 500, "{}", descriptors());
    wait_until("they are hung up on", || descriptors() < 200);
    assert_eq!(shaper.log().matches("has failed").count(), 10);
}

#[test]
#[ignore = "needs root"]
fn only_those_who_ask_for_it_get_a_shared_report() {
    let pair = Pair::create();
    let shaper = started(&pair);
    let bearer = format!("Bearer {}", token(&shaper, "view"));
    let subscribers = |age: &str| {
        let answer =
            send(&shaper, "GET /v1/status", &[("authorization", &bearer), ("cache-control", age)]);
        answer.json()["subscribers"].as_u64().unwrap()
    };
    assert_eq!(subscribers("max-age=30"), 2);
    shaper.request("DELETE", "/v1/subscribers/bob", "");
    assert_eq!(
        ["no-cache", "max-age=30", "max-age=0", "max-age=30"].map(subscribers),
        [1, 2, 1, 1]
    );
    assert_eq!(send(&shaper, "GET /v1/status", &[("cache-control", "max-age=30")]).status, 401);
}
