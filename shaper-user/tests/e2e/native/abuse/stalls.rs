//! Neighbours that hold a lock, stop reading or give up.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpStream,
    os::unix::{fs::PermissionsExt, net::UnixStream},
    process::{Command, Stdio},
};

use nix::{
    fcntl::{FcntlArg, fcntl},
    sys::{
        signal::{SIGCONT, SIGHUP, SIGKILL, SIGSTOP, SIGTERM},
        stat::Mode,
    },
    unistd::mkfifo,
};
use shaper_lab::{
    net::{Pair, Process},
    shaper::{Shaper, response},
    wait_until,
};

use crate::{shaper, started, started_with};

fn lock_run_directory_as_nobody(shaper: &Shaper) -> Process {
    let mut flock = Command::new("setpriv");
    flock.args(["--reuid=nobody", "--regid=nogroup", "--clear-groups"]);
    flock.args(["flock", "--no-fork", "--nonblock"]).arg(shaper.path("run"));
    flock.args(["sh", "-c", "echo locked; exec cat"]);
    let mut holder = Process::spawn(flock.stdin(Stdio::piped()).stdout(Stdio::piped()));
    let mut said = BufReader::new(holder.0.stdout.take().unwrap()).lines();
    assert_eq!(said.next().unwrap().unwrap(), "locked");
    holder
}

#[test]
#[ignore = "needs root"]
fn another_user_s_lock_has_no_effect() {
    let pair = Pair::create();
    let mut shaper = started(&pair.receiver, "eth0 --rate 1mbit");
    fs::set_permissions(shaper.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    shaper.stop(SIGKILL);

    let _stranger = lock_run_directory_as_nobody(&shaper);
    shaper.start("eth0 --rate 1mbit");
    assert_eq!(fs::metadata(shaper.path("run/lock")).unwrap().permissions().mode() & 0o777, 0o600);
    shaper.fails("detach", 1, &["running already"]);
    shaper.stop(SIGKILL);
    assert_eq!(shaper.json("detach")["changed"], true);
}

#[test]
#[ignore = "needs root"]
fn a_log_that_nobody_reads_holds_nothing_up() {
    let pair = Pair::create();
    let mut shaper = shaper(&pair.receiver);
    let (_unread, mut full) = std::io::pipe().unwrap();
    let room = fcntl(&full, FcntlArg::F_GETPIPE_SZ).unwrap();
    full.write_all(&vec![0; room as usize]).unwrap();
    shaper.daemon = Some(Process::spawn(shaper.command("run eth0 --rate 1mbit").stderr(full)));
    wait_until("it answers", || shaper.output("status").status.success());
    shaper.ok("set default --rate 2mbit --confirm-within 100ms");
    wait_until("it goes back", || shaper.ok("config").contains("1 Mbit/s"));
    assert!(shaper.stop(SIGTERM).success());
}

#[test]
#[ignore = "needs root"]
fn a_deadline_is_met_while_a_file_cannot_be_read_or_written() {
    // Opening a named pipe waits for its other end, as a dead file server would.
    for stuck in ["policy.toml", "run/state/pending"] {
        let pair = Pair::create();
        let shaper = started_with(&pair.receiver, "[[rule]]\nname = 'a'\nrate = '1mbit'");
        shaper.request("PATCH", "/v1/rules/a?confirm_within=2s", r#"{"rate": "2mbit"}"#);
        fs::remove_file(shaper.path(stuck)).ok();
        mkfifo(&shaper.path(stuck), Mode::S_IRWXU).unwrap();
        shaper.daemon.as_ref().unwrap().signal(SIGHUP);
        wait_until("it goes back", || shaper.log().contains("not confirmed in time"));
        assert!(!shaper.log().contains("read the policy again"), "{stuck} was no obstacle");
        wait_until("that shows", || shaper.ok("config").contains("1 Mbit/s"));
    }
}

#[test]
#[ignore = "needs root"]
fn a_change_whose_client_has_given_up_is_never_made() {
    let pair = Pair::create();
    let shaper = started(&pair.receiver, "eth0 --rate 1mbit --per all --quota 1GB/day");
    let (daemon, before) = (shaper.daemon.as_ref().unwrap(), shaper.json("quota show"));
    let send = |line: &str, body: &str| {
        let mut stream = UnixStream::connect(shaper.socket()).unwrap();
        write!(stream, "{line} HTTP/1.0\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
        stream
    };
    daemon.signal(SIGSTOP);
    let stat = format!("/proc/{}/stat", shaper.pid());
    wait_until("it has stopped", || fs::read_to_string(&stat).unwrap().contains(") T "));
    for _ in 0..20 {
        send("PATCH /v1/rules/default", r#"{"rate": "2mbit"}"#);
        send("DELETE /v1/rules/default", "");
        send("POST /v1/quotas/grant?rule=default&amount=1GB", "");
    }
    let patient = send("PATCH /v1/rules/default", r#"{"overhead": 1}"#);
    daemon.signal(SIGCONT);
    assert_eq!(response(patient).unwrap().1["changed"], true);

    // Here the daemon has taken the request, and is held up while it saves it.
    let pending = shaper.path("run/state/pending");
    mkfifo(&pending, Mode::S_IRWXU).unwrap();
    let impatient = send("PATCH /v1/rules/default", r#"{"rate": "3mbit"}"#);
    let wait_channel = format!("/proc/{}/wchan", shaper.pid());
    wait_until("it waits for the pipe", || {
        ["wait_for_partner", "fifo_open"].contains(&&*fs::read_to_string(&wait_channel).unwrap())
    });
    drop(impatient);
    fs::read(pending).unwrap();
    shaper.ok("set default --overhead 2");
    assert!(shaper.log().contains("dropped a change"));
    assert_eq!(shaper.json("status")["rules"][0]["rate"], "1 Mbit/s");
    let granted = |quotas: &serde_json::Value| quotas["quotas"][0]["granted"].as_u64();
    assert_eq!(granted(&shaper.json("quota show")), granted(&before));
}

#[test]
#[ignore = "needs root"]
fn scrapers_that_never_read_are_timed_out() {
    let pair = Pair::create();
    let mut shaper = shaper(&pair.receiver);
    // So that an answer is more than the sockets can hold.
    pair.receiver.sysctl("net.ipv4.tcp_wmem", "4096 4096 4096");
    pair.receiver.sysctl("net.ipv4.tcp_rmem", "4096 4096 4096");
    let rules = (1..100)
        .map(|port| format!("[[rule]]\nname = 'r{port}'\ndport = {port}\nrate = '1mbit'\n"));
    shaper
        .start_with(&format!("[daemon]\nmetrics = '127.0.0.1:9469'\n{}", String::from_iter(rules)));
    let scrape = || {
        let mut stream = pair.receiver.within(|| TcpStream::connect("127.0.0.1:9469")).unwrap();
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        stream
    };
    let _deaf = [(); 64].map(|()| scrape());
    let status = || response(scrape()).map(|it| it.0);
    assert_eq!(status(), Some(503));
    shaper.ok("set r1 --rate 2mbit");
    wait_until("there is room again", || status() == Some(200));
}

#[test]
#[ignore = "needs root"]
fn a_large_body_of_junk_is_refused_in_little_memory() {
    let pair = Pair::create();
    let shaper = started(&pair.receiver, "eth0 --rate 1mbit");
    let zeros = "0,".repeat(10_000_000);
    let files = String::from_iter((0..1_500_000).map(|number| format!(r#""{number}":"","#)));
    for (body, why) in [
        (format!(r#"{{"src": [{zeros}0]}}"#), "limit of 4 MB"),
        (format!(r#"{{"text": [{zeros}0]}}"#), "limit of 4 MB"),
        (format!(r#"{{{files}"rate": 1}}"#), "limit of 4 MB"),
        (format!(r#"{{"files": {{{files}"a": ""}}}}"#), "files"),
        (format!(r#"{{"files": [{zeros}0]}}"#), "not the JSON"),
    ] {
        let (status, json) = shaper.try_request("PATCH", "/v1/rules/default", &body).unwrap();
        assert!(status == 400 && json["error"].as_str().unwrap().contains(why), "{json}");
    }
    assert!(shaper.memory("VmHWM") < 1_000_000_000);
}
