//! `shaper demo`: real packets through the real datapath, drawn as they go and checked afterwards.

mod bridge;
mod download;
pub mod isp;
mod line;
mod schedule;
mod testbed;
mod tun;

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde_json::json;
use shaper_datapath::host;
use shaper_engine::text::{gauge, grouped, scaled};

use self::{schedule::Schedule, testbed::Testbed};
use super::{Global, output::print};

const FRAME_BYTES: usize = 1250;
const HEADER_BYTES: usize = 42;
const ROWS_CHECKED: usize = 3;
/// A stall empties the buckets, so a scene goes on until so many rows in turn have been on time.
const STEADY_ROWS: u32 = 6;
/// By how much those rows may be late in all.
const LATE: Duration = Duration::from_millis(60);
const MOST_ROWS: u32 = 60;
const ROW: Duration = Duration::from_millis(500);
/// At [`FRAME_BYTES`].
const PACKETS_PER_MBIT: f64 = 100.0;
const CHARACTERS_PER_MBIT: f64 = 2.0;
const FORGED_FROM: Duration = Duration::from_millis(3500);
/// Wide enough for a busy machine, where the sender is sometimes late.
const TOLERANCE: f64 = 0.1;

struct Scene {
    title: &'static str,
    rules: &'static str,
    rows: u32,
    /// Each has a port of its own.
    senders: &'static [Sender],
}

struct Sender {
    name: &'static str,
    offered_mbit: f64,
    /// What is to arrive once the buckets have filled.
    expected_mbit: f64,
    /// It starts late, and each of its packets has another source.
    is_forged: bool,
}

const fn sender(name: &'static str, offered_mbit: f64, expected_mbit: f64) -> Sender {
    Sender { name, offered_mbit, expected_mbit, is_forged: false }
}

const SCENES: &[Scene] = &[
    Scene {
        title: "shaper run receiver --rate 4mbit      each flow has a bucket of its own",
        rules: "[[rule]]\nname = 'default'\nrate = '4mbit'",
        rows: 5,
        senders: &[sender("polite", 2.0, 2.0), sender("flood", 16.0, 4.0)],
    },
    Scene {
        title: "shaper set default --rate 10mbit      the rate changes live",
        rules: "[[rule]]\nname = 'default'\nrate = '10mbit'",
        rows: 5,
        senders: &[sender("polite", 2.0, 2.0), sender("flood", 16.0, 10.0)],
    },
    Scene {
        title: "A pool of 8 Mbit/s sheds the least important first",
        rules: "[[pool]]\nname = 'p'\nrate = '8mbit'
                [[rule]]\nname = 'calls'\ndport = 5001\npool = 'p'\npriority = 0
                [[rule]]\nname = 'bulk'\npool = 'p'\npriority = 90",
        rows: 5,
        senders: &[sender("calls", 2.0, 2.0), sender("bulk", 16.0, 6.0)],
    },
    Scene {
        title: "A pool of 8 Mbit/s is shared equally, however hard each one sends",
        rules: "[[pool]]\nname = 'q'\nrate = '8mbit'\n[[rule]]\nname = 'tenants'\nper = 'dport'\npool = 'q'",
        rows: 9,
        senders: &[sender("modest", 5.0, 4.0), sender("greedy", 16.0, 4.0)],
    },
    Scene {
        title: "shaper run receiver --rate 4mbit --defend   a client keeps its packets through a forged flood",
        rules: "[[pool]]\nname = 'total'\nrate = '4mbit'\ncapacity = '1s'\ndefend = true
                [[rule]]\nname = 'default'\nper = 'src'\npool = 'total'",
        rows: 14,
        senders: &[
            sender("client", 2.0, 2.0),
            Sender { is_forged: true, ..sender("forged", 16.0, 2.0) },
        ],
    },
    Scene {
        title: "shaper set default --action delay     what is too fast waits its turn",
        rules: "[[rule]]\nname = 'default'\naction = 'delay'\nrate = '6mbit'\ncapacity = '250ms'\nearly_drop = false",
        rows: 5,
        senders: &[sender("polite", 2.0, 2.0), sender("flood", 16.0, 6.0)],
    },
];

/// Packets of one sender.
#[derive(Clone, Copy, Default, Serialize)]
struct Tally {
    sent: u64,
    received: u64,
}

pub fn run(global: &Global) -> Result<()> {
    let tell = |line: String| if global.json { Ok(()) } else { print(line) };
    let mut testbed = Testbed::new()?;
    tell(
        "UDP crosses a veth between two namespaces. █ is what arrives, ░ what is dropped.".into(),
    )?;
    let mut results = Vec::new();
    for scene in SCENES {
        tell(format!("\n{}", scene.title))?;
        if let Some(lack) = scene.rules.contains("'delay'").then(host::lack_of_fq).flatten() {
            tell(format!("  left out: {lack}"))?;
            continue;
        }
        testbed.enforce(scene.rules)?;
        let tallies = scene.play(&mut testbed, &tell)?;
        results
            .extend(scene.senders.iter().zip(tallies).map(|(sender, tally)| (sender.name, tally)));
    }
    tell(format!("\n{}", download::TITLE))?;
    let download = match tun::lack() {
        Some(lack) => tell(format!("  left out: {lack}")).map(|()| None)?,
        None => Some(download::play(&mut testbed, &tell)?),
    };
    drop(testbed);
    tell(format!("\n{}", bridge::SCENE.title))?;
    let names = bridge::SCENE.senders.iter().map(|sender| sender.name);
    results.extend(names.zip(bridge::play(&tell)?.unwrap_or_default()));
    let sent = results.iter().map(|(_, tally)| tally.sent).sum();
    let senders = results
        .iter()
        .map(|(name, it)| json!({"name": name, "sent": it.sent, "received": it.received}));
    let report = json!({"ok": true, "senders": Vec::from_iter(senders), "download": download});
    global.report(&report, |_| {
        let outcome = "each flow got its limit, and those under it lost nothing";
        let download = download.as_ref().map(|it| format!(" {it}")).unwrap_or_default();
        format!("\nChecked {} packets: {outcome}.{download}", grouped(sent))
    })
}

impl Scene {
    fn play(
        &self,
        testbed: &mut Testbed,
        tell: &impl Fn(String) -> Result<()>,
    ) -> Result<Vec<Tally>> {
        let mut schedule = Schedule::start();
        let mut tallies = vec![Tally::default(); self.senders.len()];
        let mut marks = vec![(Instant::now(), tallies.clone())];
        for row in 1..=MOST_ROWS {
            while schedule.elapsed < ROW * row {
                sleep(Duration::from_millis(2));
                self.exchange(testbed, schedule.advance(), &mut tallies)?;
            }
            testbed.datapath.supervise_bypasses()?;
            let (now, (then, before)) = (Instant::now(), &marks[marks.len() - 1]);
            let bars = self.senders.iter().zip(tallies.iter().zip(before));
            let bars =
                bars.map(|(sender, (after, before))| sender.bar(after.since(*before), now - *then));
            tell(format!("  {}", Vec::from_iter(bars).join("  ").trim_end()))?;
            marks.push((now, tallies.clone()));
            if row >= self.rows && self.has_kept_time(&marks) {
                break;
            }
        }
        // What is still in a queue has not been lost.
        sleep(ROW);
        self.exchange(testbed, Duration::ZERO, &mut tallies)?;
        // The buckets fill, and shares settle, before the last rows.
        let ((then, before), (now, after)) =
            (&marks[marks.len() - 1 - ROWS_CHECKED], &marks[marks.len() - 1]);
        for (sender, ((after, before), all)) in
            self.senders.iter().zip(after.iter().zip(before).zip(&tallies))
        {
            let checked = sender.check(*all, mbit(after.since(*before).received, *now - *then));
            if self.has_kept_time(&marks) {
                checked?;
            } else {
                checked.context("this machine is too busy to send at a steady rate")?;
            }
        }
        Ok(tallies)
    }

    /// `marks` has the start of the scene, and the end of each row.
    fn has_kept_time(&self, marks: &[(Instant, Vec<Tally>)]) -> bool {
        let rows = STEADY_ROWS.min(self.rows);
        let last = marks.len() - 1;
        marks[last].0 - marks[last - rows as usize].0 <= ROW * rows + LATE
    }

    /// Sends what is due by `elapsed`, and counts what has arrived.
    fn exchange(&self, testbed: &Testbed, elapsed: Duration, tallies: &mut [Tally]) -> Result<()> {
        let mut payload = [0; FRAME_BYTES - HEADER_BYTES];
        for ((sender, (from, to)), tally) in self.senders.iter().zip(&testbed.sockets).zip(tallies)
        {
            let elapsed = elapsed.saturating_sub(FORGED_FROM * sender.is_forged.into());
            loop {
                while to.recv(&mut payload).is_ok() {
                    tally.received += 1;
                }
                if tally.sent as f64
                    >= elapsed.as_secs_f64() * sender.offered_mbit * PACKETS_PER_MBIT
                {
                    break;
                }
                testbed::send(from, &payload, sender.is_forged.then_some(tally.sent))?;
                tally.sent += 1;
            }
        }
        Ok(())
    }
}

impl Tally {
    fn since(self, before: Self) -> Self {
        Self { sent: self.sent - before.sent, received: self.received - before.received }
    }
}

fn mbit(packets: u64, time: Duration) -> f64 {
    packets as f64 / PACKETS_PER_MBIT / time.as_secs_f64()
}

impl Sender {
    fn bar(&self, tally: Tally, time: Duration) -> String {
        let (offered, passed) = (mbit(tally.sent, time), mbit(tally.received, time));
        let share = if offered > 0.0 { passed / offered } else { 0.0 };
        let [width, widest] = [offered.min(self.offered_mbit), self.offered_mbit]
            .map(|mbit| (mbit * CHARACTERS_PER_MBIT).round() as usize);
        let bar = gauge(share, width);
        format!("{:6} {bar:widest$} {passed:4.1} of {:.0} Mbit/s", self.name, self.offered_mbit)
    }

    fn check(&self, tally: Tally, got_mbit: f64) -> Result<()> {
        let (name, lost) = (self.name, tally.sent - tally.received);
        ensure!(
            self.expected_mbit < self.offered_mbit || lost == 0,
            "the demo failed: `{name}` lost {lost} packets"
        );
        let [got, expected] =
            [got_mbit, self.expected_mbit].map(|mbit| scaled(mbit * 1e6, "bit/s"));
        let is_close = (got_mbit - self.expected_mbit).abs() <= TOLERANCE * self.expected_mbit;
        ensure!(is_close, "the demo failed: `{name}` got {got}, not {expected}");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bar_is_as_long_as_what_was_sent() {
        let bar = |sent, received| sender("flood", 4.0, 2.0).bar(Tally { sent, received }, ROW);
        assert_eq!(bar(200, 100), "flood  ████░░░░  2.0 of 4 Mbit/s");
        assert_eq!(bar(50, 50), "flood  ██        1.0 of 4 Mbit/s");
        assert_eq!(bar(0, 0), "flood            0.0 of 4 Mbit/s");
    }
}
