//! Takes a guide's steps in a namespace, with a temporary folder in place of `/etc`.

use std::{fs, path::Path, process::Command};

use nix::sys::signal::{SIGINT, SIGTERM};
use shaper_lab::{
    broker::Broker,
    net::{Namespace, stdout_of},
    shaper::Shaper,
    wait_until,
};

use super::{
    output::missing_line,
    page::{Kind, Step},
};

const UNIT: &str = include_str!("../../../../packaging/shaper.service");
const PACKAGED_POLICY: &str = include_str!("../../../../packaging/policy.toml");

pub struct Machine<'a> {
    pub shaper: Shaper<'a>,
    /// What `rabbitmqctl` controls.
    pub broker: Option<&'a Broker>,
    replacements: Vec<(&'static str, String)>,
    exported: Vec<(String, String)>,
}

impl<'a> Machine<'a> {
    /// As the .deb leaves it.
    pub fn new(namespace: &'a Namespace) -> Self {
        let shaper = crate::shaper(namespace);
        let replacements = vec![("/etc/", shaper.path("etc/").display().to_string())];
        let machine = Self { shaper, broker: None, replacements, exported: Vec::new() };
        machine.write("/etc/shaper/policy.toml", PACKAGED_POLICY);
        machine
    }

    /// Has this machine's reader type `own` wherever the guide has `example`.
    pub fn replacing(mut self, example: &'static str, own: &str) -> Self {
        self.replacements.push((example, own.into()));
        self
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.adapt(path)).unwrap()
    }

    pub fn press_ctrl_c(&mut self) {
        assert!(self.shaper.stop(SIGINT).success());
    }

    pub fn take(&mut self, step: &Step) {
        match &step.kind {
            Kind::File { text } => self.write(&step.line, text),
            Kind::Command { shown_output } => {
                let shown_output = self.adapt(shown_output);
                // A report may take a moment to catch up with the traffic.
                wait_until("the output is as the guide shows it", || {
                    let output = self.run(&step.line);
                    println!("$ {}\n{output}", step.line);
                    let missing = missing_line(&shown_output, &output);
                    missing.inspect(|line| println!("It lacks: {line}")).is_none()
                });
            }
        }
    }

    fn adapt(&self, text: &str) -> String {
        self.replacements.iter().fold(text.into(), |text, (from, to)| text.replace(from, to))
    }

    fn write(&self, path: &str, text: &str) {
        let path = self.adapt(path);
        fs::create_dir_all(Path::new(&path).parent().unwrap()).unwrap();
        fs::write(path, self.adapt(text)).unwrap();
    }

    fn run(&mut self, line: &str) -> String {
        let is_outside = |word: &String| word.starts_with('/') && !word.starts_with("/etc/");
        assert!(!words(line).iter().any(is_outside), "`{line}` would reach this machine's files");
        let words = words(&self.adapt(line));
        let words = Vec::from_iter(words.iter().map(String::as_str));
        match words[..] {
            ["shaper", "run", ..] => self.shaper.start_command(self.command(&words)),
            ["shaper" | "cp" | "chmod" | "ip" | "ethtool", ..] => {
                return stdout_of(self.command(&words).output().unwrap());
            }
            ["rabbitmqctl", ..] => return self.broker.unwrap().control(&words[1..]),
            ["export", assignment] => {
                let (name, value) = assignment.split_once('=').unwrap();
                self.exported.push((name.into(), value.into()));
            }
            // The stage `service` tests the unit under systemd. Here its commands stand in for it.
            ["systemctl", "enable", "--now", "shaper"] => return self.run(of_unit("ExecStart=")),
            ["systemctl", "reload", "shaper"] => return self.run(of_unit("ExecReload=+")),
            ["systemctl", "disable", "--now", "shaper"] => {
                assert!(self.shaper.stop(SIGTERM).success());
            }
            _ => panic!("the test does not know how to run `{line}`"),
        }
        String::new()
    }

    fn command(&self, words: &[&str]) -> Command {
        let program = if words[0] == "shaper" { crate::this_version() } else { words[0] };
        let mut command = self.shaper.tool(program);
        command.args(&words[1..]).envs(self.exported.clone());
        command
    }
}

fn of_unit(key: &str) -> &'static str {
    UNIT.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix("/usr/bin/")).unwrap()
}

/// Splits a line as a shell would. It refuses what a shell would do more with.
fn words(line: &str) -> Vec<String> {
    let word = |word: &str| match word.strip_prefix('\'') {
        Some(quoted) => quoted.strip_suffix('\'').expect("a quoted word has no spaces").to_owned(),
        None => {
            let is_plain = word.chars().all(|it| it.is_alphanumeric() || "-_.,:/=@".contains(it));
            assert!(is_plain, "`{word}` needs a shell");
            word.to_owned()
        }
    };
    line.split_whitespace().map(word).collect()
}
