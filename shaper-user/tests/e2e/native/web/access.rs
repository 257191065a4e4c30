//! Who gets in, and what each role may do.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
};

use nix::sys::signal::{SIGKILL, SIGTERM};
use shaper_lab::{disk::SmallDisk, net::Pair, wait_until};

use super::{ADDRESS, RUN, SITE, ask, send, started, token};
use crate::expect_missing;

/// Each with the least role that may send it.
const REQUESTS: &[(&str, &str)] = &[
    ("view", "GET /v1/status"),
    ("view", "GET /v1/policy"),
    ("view", "GET /v1/search?text=ann"),
    ("view", "GET /v1/usage.csv"),
    ("view", "GET /v1/changes"),
    ("view", "GET /metrics"),
    ("support", r#"PATCH /v1/rules/ann?for=1h {"download": "70mbit"}"#),
    ("support", r#"PATCH /v1/rules/100.64.0.2 {"suspended": true}"#),
    ("support", r#"PUT /v1/subscribers/eve {"addresses": "100.64.0.9", "rate": "1mbit"}"#),
    ("support", "DELETE /v1/subscribers/eve"),
    ("support", "POST /v1/quotas/grant?rule=ann&amount=1GB"),
    ("support", "POST /v1/quotas/reset?rule=ann"),
    ("support", r#"POST /v1/bans {"addresses": ["203.0.113.9", "203.0.113.10"]}"#),
    ("support", r#"POST /v1/bans/lift {"addresses": ["203.0.113.9"]}"#),
    ("admin", r#"POST /v1/bans {"addresses": ["192.0.2.0/24"], "force": true}"#),
    ("admin", r#"POST /v1/bans/lift {"all": true}"#),
    ("admin", r#"PATCH /v1/rules/dns {"rate": "7pps"}"#),
    ("admin", r#"PATCH /v1/rules/198.51.100.7 {"rate": "8pps"}"#),
    ("admin", r#"PATCH /v1/rules/mast {"download": "2gbit"}"#),
    ("admin", r#"PATCH /v1/rules/pool:mast {"download": "3gbit"}"#),
    ("admin", r#"PATCH /v1/rules/plan%3Ahome {"download": "60mbit"}"#),
    ("admin", r#"PATCH /v1/rules/unlisted {"download": "2mbit"}"#),
    ("admin", r#"PATCH /v1/rules/ann?confirm_within=1h {"upload": "7mbit"}"#),
    ("admin", "POST /v1/confirm"),
    ("admin", r#"PATCH /v1/rules/ann {"upload": "8mbit", "files": {"a.txt": ""}}"#),
    ("admin", r#"PUT /v1/subscribers/plan:pro {"addresses": "100.64.0.9", "rate": "1mbit"}"#),
    ("admin", r#"PUT /v1/subscribers/pool:mast {"addresses": "100.64.0.10", "rate": "1mbit"}"#),
    ("support", "DELETE /v1/subscribers/pool:mast"),
    ("admin", "POST /v1/quotas/grant?rule=dns&amount=1GB"),
    ("admin", "POST /v1/quotas/reset?rule=dns"),
    ("admin", "POST /v1/pools/mast/inject?overload=1&for=1s"),
    ("admin", r#"PUT /v1/rules/new {"src": "203.0.113.1", "action": "drop"}"#),
    ("admin", "DELETE /v1/rules/new"),
    ("admin", r#"POST /v1/containers/keep {"network": "a", "endpoints": []}"#),
    ("admin", r#"PUT /v1/policy/refusal {"error": "no"}"#),
    ("admin", r#"PUT /v1/policy?force=true {"text": "[daemon]"}"#),
    ("admin", "GET /v1/tokens"),
    ("admin", "PUT /v1/tokens/more?role=admin"),
    ("admin", "DELETE /v1/tokens/more"),
    ("admin", "POST /v1/links?role=admin"),
];

#[test]
#[ignore = "needs root"]
fn each_role_may_do_its_part_and_no_more() {
    let pair = Pair::create();
    let shaper = started(&pair);
    let tokens = ["view", "support", "admin"].map(|role| (role, token(&shaper, role)));
    for (least, line) in REQUESTS {
        let before = shaper.json("changes --top 99");
        for answer in [send(&shaper, line, &[]), ask(&shaper, "shaper_wrong", line)] {
            assert_eq!(
                (answer.status, answer.header("www-authenticate")),
                (401, "Bearer"),
                "{line}"
            );
        }
        let place = tokens.iter().position(|it| it.0 == *least).unwrap();
        for (role, token) in &tokens[..place] {
            let answer = ask(&shaper, token, line);
            assert_eq!(answer.status, 403, "{role}: {line}: {}", answer.text);
            assert!(answer.json()["error"].as_str().unwrap().contains("needs the role"));
        }
        assert_eq!(shaper.json("changes --top 99"), before, "{line}");
        let answer = ask(&shaper, &tokens[place].1, line);
        assert_eq!(answer.status, 200, "{line}: {}", answer.text);
        if answer.text.contains(r#""changed":true"#) {
            assert_eq!(shaper.json("changes")["changes"][0]["token"], *least, "{line}");
        }
    }
    for path in ["/", "/network", "/show?name=ann", "/attacks/1", "/login"] {
        let page = send(&shaper, &format!("GET {path}"), &[]).text;
        assert!(page.contains("Log in to shaper") && !page.contains("<script"), "{page}");
    }
    let login = format!("POST /login token={}", tokens[0].1);
    let login = send(&shaper, &login, &[("origin", SITE)]);
    let page = send(&shaper, "GET /", &[("cookie", login.header("set-cookie"))]).text;
    let file = format!("GET {}", page.split('"').find(|it| it.ends_with("/app.js")).unwrap());
    assert_eq!(
        [send(&shaper, &file, &[]).status, ask(&shaper, &tokens[0].1, &file).status],
        [401, 200]
    );
    assert_eq!(send(&shaper, "GET /v1/nothing", &[]).status, 401);
    assert_eq!(ask(&shaper, &tokens[0].1, "GET /v1/nothing").status, 404);
}

#[test]
#[ignore = "needs root"]
fn a_temporary_change_does_not_pass_to_the_plan_that_its_subscriber_hid() {
    let pair = Pair::create();
    let shaper = started(&pair);
    shaper.ok("subscriber add plan:home --addresses 100.64.0.9 --rate 1mbit");
    shaper.ok("set plan:home --download 2mbit --for 1h");
    shaper.ok("subscriber remove plan:home");
    assert_eq!(shaper.json("subscriber list ann")["subscribers"][0]["download"], "50 Mbit/s");
}

#[test]
#[ignore = "needs root"]
fn a_token_is_stored_hashed_and_its_removal_works_at_once() {
    let pair = Pair::create();
    let mut shaper = started(&pair);
    let secret = shaper.ok("token add desk --role support").trim().to_owned();
    shaper.fails("token add desk --role view", 2, &["already"]);
    shaper.fails("token add other --role boss", 2, &["`boss` is unknown"]);
    shaper.fails("token remove dsk", 2, &["`desk`"]);
    shaper.stop(SIGKILL);
    shaper.start(RUN);
    let stored = fs::read_to_string(shaper.path("data/tokens.json")).unwrap();
    let all = [stored, shaper.log(), shaper.ok("token list"), shaper.ok("--json token list")];
    assert!(all.iter().all(|text| text.contains("desk") && !text.contains(&secret[10..40])));

    // A token cannot pass itself off as an operator of the fleet.
    let bearer = format!("Bearer {secret}");
    let headers = [("authorization", &*bearer), ("shaper-remote", "command=1&operator=boss")];
    assert_eq!(send(&shaper, r#"PATCH /v1/rules/dns {"rate": "1pps"}"#, &headers).status, 403);
    assert_eq!(send(&shaper, r#"PATCH /v1/rules/ann {"upload": "1mbit"}"#, &headers).status, 200);
    ask(&shaper, &secret, r#"POST /v1/bans {"addresses": ["203.0.113.9"]}"#);
    ask(&shaper, &secret, "POST /v1/quotas/grant?rule=ann&amount=1GB");
    wait_until("each is logged", || shaper.log().matches("(by token `desk`)").count() >= 3);

    let mut events = pair.receiver.within(|| TcpStream::connect(ADDRESS).unwrap());
    write!(events, "GET /v1/events HTTP/1.0\r\nauthorization: {bearer}\r\n\r\n").unwrap();
    events.set_read_timeout(Some(std::time::Duration::from_secs(50))).unwrap();
    events.read_exact(&mut [0; 12]).unwrap();
    let mut slow = pair.receiver.within(|| TcpStream::connect(ADDRESS).unwrap());
    let body = r#"{"upload": "9mbit"}"#;
    let head = format!(
        "authorization: {bearer}\r\nexpect: 100-continue\r\ncontent-length: {}",
        body.len()
    );
    write!(slow, "PATCH /v1/rules/ann HTTP/1.1\r\n{head}\r\n\r\n").unwrap();
    slow.read_exact(&mut [0; 12]).unwrap();
    shaper.ok("token remove desk");
    slow.write_all(body.as_bytes()).unwrap();
    assert!(std::io::read_to_string(slow).unwrap().contains("401 Unauthorized"));
    assert_eq!(ask(&shaper, &secret, "GET /v1/status").status, 401);
    events.read_to_end(&mut Vec::new()).expect("the stream of events ends");
}

#[test]
#[ignore = "needs root"]
fn a_link_logs_in_once_and_only_the_page_can_use_its_cookie() {
    let pair = Pair::create();
    let shaper = started(&pair);
    let link = shaper.ok("web").trim().strip_prefix(SITE).unwrap().to_owned();
    assert_eq!(send(&shaper, &format!("HEAD {link}"), &[]).header("set-cookie"), "");
    let answer = send(&shaper, &format!("GET {link}"), &[]);
    assert_eq!((answer.status, answer.header("location")), (303, "/"));
    let (cookie, attributes) = answer.header("set-cookie").split_once(';').unwrap();
    assert!(attributes.contains("HttpOnly") && attributes.contains("SameSite=Lax"));
    let again = send(&shaper, &format!("GET {link}"), &[]);
    assert_eq!((again.status, again.header("set-cookie")), (401, ""));

    let ban = r#"POST /v1/bans {"addresses": ["203.0.113.9"]}"#;
    for (line, header, status) in [
        (ban, ("accept", "*/*"), 403),
        (ban, ("origin", "http://127.0.0.1:8081"), 403),
        (ban, ("origin", "null"), 403),
        (ban, ("sec-fetch-site", "same-site"), 403),
        ("GET /v1/status", ("sec-fetch-site", "cross-site"), 403),
        ("POST /login token=a", ("origin", "http://other.example"), 403),
        ("GET /network", ("sec-fetch-site", "cross-site"), 200),
        (ban, ("origin", SITE), 200),
        ("DELETE /v1/session", ("sec-fetch-site", "same-origin"), 204),
        ("GET /v1/status", ("origin", SITE), 401),
    ] {
        let answer = send(&shaper, line, &[("cookie", cookie), header]);
        assert_eq!(answer.status, status, "{line} {header:?}: {}", answer.text);
        assert!(answer.header("content-security-policy").contains("frame-ancestors 'none'"));
    }
    assert_eq!(shaper.json("token list")["tokens"], serde_json::json!([]));
}

#[test]
#[ignore = "needs root"]
fn a_full_disk_or_a_damaged_file_lets_nobody_in_and_loses_nothing() {
    let pair = Pair::create();
    let mut shaper = crate::shaper(&pair.receiver);
    let disk = SmallDisk::mount(shaper.path("data"), 20 << 20);
    let run = "eth0 --rate 1mbit --web 127.0.0.1:8080";
    shaper.start(run);
    let [view, admin] = ["view", "admin"].map(|role| token(&shaper, role));
    disk.fill();
    shaper.fails("token add late --role view", 1, &["no token is made"]);
    assert!(shaper.json("token remove view")["warnings"].to_string().contains("would undo"));
    assert_eq!(ask(&shaper, &view, "GET /v1/status").status, 401);
    assert!(shaper.ok("status").contains("FAILED: a restart would undo"));
    disk.empty();
    wait_until("it is saved", || !shaper.ok("status").contains("FAILED"));
    shaper.stop(SIGTERM);

    let good = fs::read_to_string(shaper.path("data/tokens.json")).unwrap();
    shaper.write("data/tokens.json", good.replace(r#""name":"admin""#, r#""name":"other""#));
    shaper.start(run);
    expect_missing(&shaper, &["tokens"]);
    assert_eq!(ask(&shaper, &admin, "GET /v1/status").status, 401);
    shaper.fails("token add new --role view", 1, &["tokens.json", "damaged"]);
    shaper.write("data/tokens.json", good);
    shaper.ok("token add new --role view");
    expect_missing(&shaper, &[]);
    assert_eq!([&view, &admin].map(|it| ask(&shaper, it, "GET /v1/status").status), [401, 200]);
    assert!(shaper.ok("changes").contains("removed token `view`"));
}
