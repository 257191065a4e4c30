//! One host, from the release through an upgrade and many kills.

use std::{
    os::unix::process::ExitStatusExt,
    path::Path,
    sync::atomic::Ordering::Relaxed,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use fastrand::Rng;
use nix::sys::signal::{SIGKILL, SIGUSR2};
use serde_json::Value as Json;

use super::{changes::Change, figures::Figures, links, model::Model, streams, traffic::Traffic};
use crate::{disk::SmallDisk, net::Pair, shaper::Shaper};

const RUN: &str = "--config policy.toml";

struct Trial<'a> {
    /// They are unmounted before `shaper` removes its folder.
    disks: [SmallDisk; 2],
    is_full: bool,
    shaper: Shaper<'a>,
    pair: &'a Pair,
    hook: &'static str,
    /// The host is a bridge between the pair.
    has_bypass: bool,
    traffic: &'a Traffic<'a>,
    model: Model<'a>,
    figures: &'a mut Figures,
    random: Rng,
    /// How long the last of each took. Kills are spread over that, on a machine of any speed.
    start_time: Duration,
    change_time: Duration,
}

pub fn run(
    [release, program]: [&Path; 2],
    seed: u64,
    figures: &mut Figures,
    is_done: impl Fn(&Figures) -> bool,
) {
    // Most kills go to the policy that is cheap to start.
    let (streams, most_rounds) =
        if seed.is_multiple_of(3) { (streams::ALL, 24) } else { (streams::PLAIN, 200) };
    // The release has no bypass, so such a trial starts with this version.
    let has_bypass = seed % 4 == 2;
    let (pair, middle) = if has_bypass { links::bridged_pair() } else { (Pair::create(), None) };
    // While a link is down, the filter would drop packets that shaper has passed.
    for devices in ["all", "default", "eth0"] {
        pair.receiver.sysctl(&format!("net.ipv4.conf.{devices}.rp_filter"), "0");
    }
    let traffic = Traffic::new(&pair, streams);
    let shaper = Shaper::new(
        if has_bypass { program } else { release },
        middle.as_ref().unwrap_or(&pair.receiver),
    );
    let mut random = Rng::with_seed(seed);
    let hook = random.choice(["tc", "tc", "xdp", "xdp-generic"]).unwrap();
    let mut trial = Trial {
        disks: ["run", "data"].map(|name| SmallDisk::mount(shaper.path(name), 4_000_000)),
        is_full: false,
        shaper,
        pair: &pair,
        hook,
        has_bypass,
        traffic: &traffic,
        model: Model::new(&traffic),
        figures,
        random,
        start_time: Duration::ZERO,
        change_time: Duration::ZERO,
    };
    trial.shaper.write("policy.toml", streams::policy(streams, hook, has_bypass));
    trial.start();
    trial.prepare_release();
    traffic.flow_during(seed, || {
        trial.upgrade_to(program);
        for _ in 0..trial.random.u8(most_rounds / 2..most_rounds) {
            if is_done(trial.figures) {
                break;
            }
            trial.round();
        }
    });
    trial.model.check_limits(&trial.shaper, trial.figures);
    trial.figures.packets_bypassed += if has_bypass { trial.shaper.bypassed()[0] } else { 0 };
    trial.figures.packets_sent += traffic.sent.load(Relaxed);
}

impl Trial<'_> {
    /// The release exceeds the bound where two CPUs meet a new flow or a new rate. So it gets both
    /// before the traffic starts.
    fn prepare_release(&mut self) {
        for _ in 0..2 {
            let change = self.model.acknowledged.change_rate(&mut self.random);
            self.make(&change);
        }
        self.traffic.streams.iter().for_each(|stream| self.traffic.send(stream));
    }

    fn upgrade_to(&mut self, program: &Path) {
        for _ in 0..4 {
            let (settings, random) = (&self.model.acknowledged, &mut self.random);
            let grant = settings.grant(random).filter(|_| random.bool());
            let change = grant.unwrap_or_else(|| settings.change_ban(random));
            self.make(&change);
        }
        sleep(Duration::from_millis(self.random.u64(..200)));
        match self.random.bool() {
            true => assert!(self.shaper.stop(SIGUSR2).success()),
            false => self.kill(),
        }
        self.shaper.program = program.into();
        self.restart();
        self.figures.upgrades += u64::from(!self.has_bypass);
    }

    fn round(&mut self) {
        if self.one_in(40) && !self.has_bypass {
            self.replace_veth();
        }
        let full_disk = self.one_in(10).then(|| self.random.usize(..self.disks.len()));
        if let Some(disk) = full_disk {
            self.disks[disk].fill();
            self.is_full = true;
            self.figures.full_disks += 1;
        }
        self.maybe_disturb_link();
        for _ in 0..self.random.u8(1..3) {
            let change = self.draw_change();
            self.make(&change);
        }
        self.kill_during_a_change();
        self.maybe_disturb_link();
        if let Some(disk) = full_disk {
            self.kill_during_a_start();
            self.disks[disk].empty();
            self.is_full = false;
        }
        self.restart();
    }

    fn one_in(&mut self, times: u8) -> bool {
        self.random.u8(..times) == 0
    }

    fn draw_change(&mut self) -> Change {
        let (settings, random) = (&self.model.acknowledged, &mut self.random);
        match random.u8(..4) {
            0 => settings.grant(random).unwrap_or_else(|| settings.change_rate(random)),
            1 => settings.change_rate(random),
            _ => settings.change_ban(random),
        }
    }

    fn make(&mut self, change: &Change) {
        self.model.ask(change);
        let start = Instant::now();
        let answer = change.ask(&self.shaper.socket()).expect("the daemon answers");
        self.change_time = start.elapsed();
        self.note(change, answer);
    }

    fn note(&mut self, change: &Change, (status, body): (u16, Json)) {
        if status == 200 {
            self.model.settle(change.result.clone());
            self.figures.changes_acknowledged += 1;
        } else {
            assert!(self.is_full, "{change:?} is refused: {status} {body}");
            self.model.settle(self.model.acknowledged.clone());
            self.figures.changes_refused += 1;
        }
    }

    fn kill_during_a_change(&mut self) {
        let (change, socket) = (self.draw_change(), self.shaper.socket());
        self.model.ask(&change);
        let answer = thread::scope(|scope| {
            let asking = scope.spawn(|| change.ask(&socket));
            sleep(self.change_time.mul_f64(1.5 * self.random.f64()));
            self.kill();
            asking.join().unwrap()
        });
        match answer {
            Some(answer) => self.note(&change, answer),
            None => self.figures.changes_unanswered += 1,
        }
    }

    fn kill_during_a_start(&mut self) {
        self.shaper.spawn(self.shaper.command(&format!("run {RUN}")));
        sleep(self.start_time.mul_f64(self.random.f64()));
        let status = self.shaper.stop(SIGKILL);
        if status.signal() == Some(SIGKILL as i32) {
            self.figures.kills += 1;
            self.figures.kills_in_a_start += 1;
        } else {
            assert!(self.is_full && status.code() == Some(1), "a start has ended: {status}");
        }
    }

    fn kill(&mut self) {
        assert_eq!(self.shaper.stop(SIGKILL).signal(), Some(SIGKILL as i32), "it ended by itself");
        self.figures.kills += 1;
    }

    fn start(&mut self) {
        let start = Instant::now();
        self.shaper.start(RUN);
        self.start_time = start.elapsed();
    }

    fn restart(&mut self) {
        while !self.one_in(3) {
            self.kill_during_a_start();
        }
        self.start();
        self.model.check_for_gaps();
        self.model.check_settings(&self.shaper);
    }

    fn maybe_disturb_link(&mut self) {
        if self.has_bypass && self.one_in(3) {
            links::disturb_bridge(self.shaper.namespace, &mut self.random);
            self.figures.link_events += 1;
        } else if !self.has_bypass && self.one_in(12) {
            links::disturb(self.pair, self.traffic, self.hook, &mut self.random);
            self.figures.link_events += 1;
        }
    }

    /// A new interface is not limited until a daemon has seen it, so the traffic waits for that.
    fn replace_veth(&mut self) {
        self.traffic.pause_while(|| {
            let has_no_daemon = self.random.bool();
            if has_no_daemon {
                self.kill();
            }
            let index = links::replace_veth(self.pair);
            if has_no_daemon {
                self.start();
            }
            let has_egress = self.traffic.streams.iter().any(|it| it.is_egress);
            links::wait_until_limited(&self.shaper, index, 1 + usize::from(has_egress));
        });
        self.figures.link_events += 1;
    }
}

impl Drop for Trial<'_> {
    /// The pins lie on one of the disks, so they go first.
    fn drop(&mut self) {
        self.shaper.daemon = None;
        self.shaper.command("detach").output().ok();
    }
}
