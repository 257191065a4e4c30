//! Drives the `shaper` program as a user does.

use std::{
    fs::{self, File},
    io::{Read, Write},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    process::{Command, ExitStatus, Output},
    time::Duration,
};

use nix::sys::signal::Signal;
use serde_json::Value as Json;
use tempfile::TempDir;

use crate::{
    net::{Namespace, Process, stdout_of},
    wait_until,
};

/// The program in one namespace, with folders of its own. Command lines are split at spaces.
pub struct Shaper<'a> {
    pub program: PathBuf,
    pub namespace: &'a Namespace,
    pub daemon: Option<Process>,
    folder: TempDir,
}

impl<'a> Shaper<'a> {
    pub fn new(program: impl AsRef<Path>, namespace: &'a Namespace) -> Self {
        Self {
            program: program.as_ref().into(),
            namespace,
            daemon: None,
            folder: TempDir::new().unwrap(),
        }
    }

    /// In the folder that commands start from.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        fs::write(self.path(name), text).unwrap();
    }

    /// Another program, with the same folders.
    pub fn tool(&self, program: impl AsRef<Path>) -> Command {
        let mut command = self.namespace.command(program.as_ref());
        command.current_dir(self.folder.path());
        command.env("SHAPER_RUN_DIR", self.path("run")).env("SHAPER_DATA_DIR", self.path("data"));
        command
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = self.tool(&self.program);
        command.args(line.split_whitespace());
        command
    }

    pub fn output(&self, line: &str) -> Output {
        self.command(line).output().unwrap()
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        stdout_of(self.output(line))
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Json {
        serde_json::from_str(&self.ok(&format!("--json {line}"))).unwrap()
    }

    /// Expects the command to fail with `status`, and to say each of `words`.
    #[track_caller]
    pub fn fails(&self, line: &str, status: i32, words: &[&str]) {
        expect_failure(&self.output(line), status, words);
    }

    /// Starts a daemon with these arguments to `run`, and waits until it answers.
    #[track_caller]
    pub fn start(&mut self, arguments: &str) {
        self.start_command(self.command(&format!("run {arguments}")));
    }

    /// Starts a daemon on `eth0` with these sections in `policy.toml`.
    #[track_caller]
    pub fn start_with(&mut self, sections: &str) {
        self.write_policy(sections);
        self.start("--config policy.toml");
    }

    pub fn write_policy(&self, sections: &str) {
        self.write("policy.toml", format!("[[interface]]\nname = 'eth0'\n{sections}"));
    }

    pub fn spawn(&mut self, mut command: Command) {
        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        self.daemon = Some(Process::spawn(command.stderr(log)));
    }

    #[track_caller]
    pub fn start_command(&mut self, command: Command) {
        self.spawn(command);
        wait_until("the daemon answers", || {
            let ended = self.daemon.as_mut().unwrap().0.try_wait().unwrap();
            assert!(ended.is_none(), "the daemon has ended: {}", self.log());
            self.try_request("GET", "/v1/stats?rule=", "").is_some()
        });
    }

    pub fn stop(&mut self, signal: Signal) -> ExitStatus {
        self.daemon.as_ref().unwrap().signal(signal);
        self.wait()
    }

    pub fn wait(&mut self) -> ExitStatus {
        let mut daemon = self.daemon.take().unwrap();
        wait_until("the daemon ends", || daemon.0.try_wait().unwrap().is_some());
        daemon.0.wait().unwrap()
    }

    pub fn pid(&self) -> u32 {
        self.daemon.as_ref().unwrap().0.id()
    }

    /// A size in bytes from the daemon's `/proc/PID/status`.
    pub fn memory(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() * 1024
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    pub fn socket(&self) -> PathBuf {
        self.path("run/shaper.sock")
    }

    /// Asks the API directly, which is quicker than starting a process.
    pub fn try_request(&self, method: &str, target: &str, body: &str) -> Option<(u16, Json)> {
        request(&self.socket(), method, target, body)
    }

    #[track_caller]
    pub fn request(&self, method: &str, target: &str, body: &str) -> Json {
        let (status, json) = self.try_request(method, target, body).expect("the daemon answers");
        assert_eq!(status, 200, "{json}");
        json
    }

    #[track_caller]
    pub fn rule(&self, name: &str) -> Json {
        self.request("GET", &format!("/v1/stats?rule={name}"), "")["rules"][0].take()
    }

    /// The packets that a rule has passed and dropped.
    #[track_caller]
    pub fn verdicts(&self, name: &str) -> [u64; 2] {
        let rule = self.rule(name);
        ["passed", "dropped"].map(|verdict| rule[verdict]["packets"].as_u64().unwrap())
    }

    /// The same, once they add up to `sent`.
    #[track_caller]
    pub fn settled(&self, name: &str, sent: u64) -> [u64; 2] {
        wait_until("every packet is counted", || self.verdicts(name).iter().sum::<u64>() >= sent);
        let verdicts = self.verdicts(name);
        assert_eq!(verdicts.iter().sum::<u64>(), sent);
        verdicts
    }
}

impl Drop for Shaper<'_> {
    fn drop(&mut self) {
        self.daemon = None;
        if std::thread::panicking() {
            eprintln!("The daemon's log:\n{}", self.log());
        }
        if self.path("run").exists() {
            self.command("detach").output().ok();
        }
    }
}

pub fn request(socket: &Path, method: &str, target: &str, body: &str) -> Option<(u16, Json)> {
    let mut stream = UnixStream::connect(socket).ok()?;
    // A daemon that hangs then fails the test, which prints its log.
    stream.set_read_timeout(Some(Duration::from_secs(300))).unwrap();
    let head = format!("{method} {target} HTTP/1.0\r\ncontent-length: {}\r\n\r\n", body.len());
    stream.write_all((head + body).as_bytes()).ok()?;
    response(stream)
}

pub fn response(mut stream: impl Read) -> Option<(u16, Json)> {
    let mut bytes = Vec::new();
    // A server that has refused a request need not read the rest of it.
    stream.read_to_end(&mut bytes).ok();
    let (head, body) = str::from_utf8(&bytes).ok()?.split_once("\r\n\r\n")?;
    Some((head.split(' ').nth(1)?.parse().ok()?, serde_json::from_str(body).unwrap_or_default()))
}

#[track_caller]
pub fn expect_failure(output: &Output, status: i32, words: &[&str]) {
    let said = String::from_utf8_lossy(&output.stderr) + String::from_utf8_lossy(&output.stdout);
    assert_eq!(output.status.code(), Some(status), "{said}");
    assert!(words.iter().all(|word| said.contains(word)) && !said.contains("backtrace"), "{said}");
}
