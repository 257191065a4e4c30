//! Steps of the wall clock, on a test clock.

use shaper_common::abi::{key::Key, quota::Usage, time::TICKS_PER_SECOND};
use shaper_engine::report::quotas::Quotas;
use shaper_policy::{fixtures::policy, model::calendar::Moment};
use tempfile::TempDir;

use super::*;

const MONTHLY: &str = "1000B/month";

struct Host {
    now: Moment,
    view: Arc<View>,
    store: QuotaStore,
    mirror: Mirror,
    _folder: TempDir,
}

impl Host {
    /// It has used 700 bytes at `time`.
    fn new(quota: &str, time: &str) -> Self {
        let now = Moment { ticks: TICKS_PER_SECOND, wall: format!("{time}Z").parse().unwrap() };
        let policy = policy(&format!("[[rule]]\nname = 'a'\nper = 'all'\nquota = '{quota}'"));
        let view = Arc::new(View::offline(policy.into(), Vec::new(), now).unwrap());
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        let store = QuotaStore::new(folder.path(), folder.path()).unwrap();
        let mut host = Self { now, view, store, mirror: Mirror::default(), _folder: folder };
        host.switch();
        host.pass(700);
        host
    }

    fn switch(&mut self) {
        self.mirror.restore(&self.store, &self.view, self.now).unwrap();
        self.mirror.switch_to(Some(&self.view), self.now);
    }

    fn wait(&mut self, seconds: u64) {
        self.now.ticks += seconds * TICKS_PER_SECOND;
        self.now.wall += Duration::from_secs(seconds);
    }

    fn set_clock(&mut self, time: &str) {
        self.now.wall = format!("{time}Z").parse().unwrap();
        assert!(calendar::is_stale(&self.view, self.now));
        self.view = self.view.moved_to(self.view.host.clone(), self.now).into();
        self.switch();
    }

    /// The daemon ends, and the next one will have no more than the disk and the kernel.
    fn stop(&mut self) {
        self.mirror.read_kernel(self.now.ticks);
        let records = std::mem::take(&mut self.mirror).records.into_iter().flatten();
        let changes = Vec::from_iter(records.map(|(name, record)| (name, Some(record))));
        self.store.save(&changes, &[], self.now.ticks).unwrap();
    }

    fn pass(&self, bytes: u64) {
        let holder = self.view.holders().next().unwrap();
        let usage: &Usage = holder.usage(&Key::default()).unwrap();
        usage.refresh(&holder.allowance(), self.now.ticks);
        usage.take(bytes, 1000).unwrap();
    }

    /// What is used after a packet of one byte, and when that resets.
    fn state(&self) -> String {
        self.pass(1);
        let quota = &Quotas::read(&self.view, None, None, 1, self.now).unwrap().quotas[0];
        format!("{} until {}", quota.used, quota.resets_at.unwrap().strftime("%F %R"))
    }
}

#[test]
fn a_calendar_period_follows_the_clock_with_or_without_a_daemon() {
    for (time, expected) in [
        ("2027-04-02T00:00", "1 until 2027-05-01 00:00"),
        ("2027-04-29T00:00", "1 until 2027-05-01 00:00"),
        ("2027-03-31T00:00", "701 until 2027-04-01 00:00"),
        ("2027-03-02T00:00", "701 until 2027-04-01 00:00"),
        ("2027-02-20T00:00", "701 until 2027-03-01 00:00"),
        ("2001-01-15T00:00", "701 until 2001-02-01 00:00"),
        ("2027-02-28T23:59:30", "701 until 2027-04-01 00:00"),
    ] {
        for is_stopped in [false, true] {
            let mut host = Host::new(MONTHLY, "2027-03-10T12:00");
            if is_stopped {
                host.stop();
            }
            host.set_clock(time);
            assert_eq!(host.state(), expected, "{time}");
        }
    }
}

#[test]
fn a_clock_that_is_wrong_for_a_while_costs_no_use() {
    let mut host = Host::new(MONTHLY, "2027-03-10T12:00");
    host.set_clock("1970-01-01T00:00");
    host.wait(60);
    host.stop();
    host.set_clock("1970-01-02T00:00");
    host.set_clock("2027-03-11T00:00");
    assert_eq!(host.state(), "701 until 2027-04-01 00:00");
}

#[test]
fn a_period_that_was_over_before_the_step_moves_no_later_end() {
    let mut host = Host::new(MONTHLY, "2027-03-31T12:00");
    host.wait(86_400);
    host.set_clock("2027-05-25T00:00");
    assert_eq!(host.state(), "1 until 2027-06-01 00:00");
}

#[test]
fn a_period_of_fixed_length_keeps_its_length() {
    let mut host = Host::new("1000B/7d", "2027-03-10T12:00");
    host.set_clock("2027-04-02T00:00");
    assert_eq!(host.state(), "701 until 2027-04-09 00:00");
    // After a reboot, this is all that tells its end.
    let record = host.mirror.records.iter().flatten().next().unwrap().1;
    assert_eq!(record.due.to_string(), "2027-04-09T00:00:00Z");
}
