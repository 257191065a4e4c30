//! A month of hourly exports on a test clock. A model says what each subscriber is to have, and real
//! sockets count what each has been delivered.

use std::collections::BTreeSet;

use fastrand::Rng;
use jiff::{SignedDuration, Timestamp, Zoned};
use nix::sys::signal::{SIGKILL, SIGTERM};
use serde_json::{Value as Json, json};
use shaper_lab::{clock::WallClock, net::Pair, shaper::Shaper, traffic::Udp, wait_until};

use super::RUN;
use crate::shaper;

const ZONE: &str = "Europe/Berlin";
/// The clocks go back on the 25th.
const MONTHS: [&str; 3] = ["2026-09", "2026-10", "2026-11"];
const SUBSCRIBERS: usize = 24;
const FRAME: usize = 1000;
const SECTIONS: &str = "
    [[plan]]\nname = 'home'\nrate = '1mbit'\ncapacity = '5kB'
    [[plan]]\nname = 'pro'\nrate = '2mbit'\ncapacity = '5kB'
    [[schedule]]\nplan = 'home'\nhours = '23:00-07:00'\ndownload = '3mbit'
    [[subscribers]]\nfile = 'plans.csv'";

#[derive(Clone, Default)]
struct Customer {
    /// The cells of its row.
    is_pro: bool,
    override_mbit: Option<u32>,
    is_suspended_in_file: bool,
    /// Its live changes.
    boost_mbit: Option<u32>,
    is_suspended_by_desk: Option<bool>,
}

impl Customer {
    fn is_suspended(&self) -> bool {
        self.is_suspended_by_desk.unwrap_or(self.is_suspended_in_file)
    }

    fn download(&self, time: &Zoned) -> String {
        let is_night = !(7..23).contains(&time.hour());
        let of_plan = if self.is_pro { 2 } else { 1 + 2 * u32::from(is_night) };
        format!("{} Mbit/s", self.boost_mbit.or(self.override_mbit).unwrap_or(of_plan))
    }

    /// A cell that changes ends the live change of its field.
    fn change_in_billing(&mut self, random: &mut Rng) {
        match random.u8(..3) {
            0 => self.is_pro ^= true,
            1 => (self.override_mbit, self.boost_mbit) = (self.override_mbit.xor(Some(5)), None),
            _ => {
                (self.is_suspended_in_file, self.is_suspended_by_desk) =
                    (!self.is_suspended_in_file, None)
            }
        }
    }

    fn call_the_desk(&mut self, random: &mut Rng) -> String {
        if random.bool() {
            return format!(
                "--download {}mbit --for 300d",
                self.boost_mbit.insert(random.u32(10..99))
            );
        }
        let is_suspended = !self.is_suspended();
        self.is_suspended_by_desk = Some(is_suspended);
        (if is_suspended { "--suspended" } else { "--no-suspended" }).into()
    }
}

fn export(customers: &[Customer]) -> String {
    let rows = customers.iter().enumerate().map(|(n, it)| {
        let (plan, suspended) =
            (["home", "pro"][usize::from(it.is_pro)], u8::from(it.is_suspended_in_file));
        let download = it.override_mbit.map(|it| format!("{it}mbit")).unwrap_or_default();
        format!("c{n},10.0.0.{},{plan},{download},{suspended}\n", n + 1)
    });
    format!("name,addresses,plan,download,suspended\n{}", String::from_iter(rows))
}

fn broken(export: &str, random: &mut Rng) -> String {
    match random.u8(..3) {
        0 => export.lines().take(random.usize(1..9)).flat_map(|line| [line, "\n"]).collect(),
        1 => format!("{export}twin,10.0.0.1,home,,\n"),
        _ => "<html>504 Gateway Time-out</html>".into(),
    }
}

fn wait_for_plans(shaper: &Shaper, customers: &[Customer], time: &Zoned) {
    let expected =
        Vec::from_iter(customers.iter().map(|it| json!([it.download(time), it.is_suspended()])));
    wait_until(&format!("at {time} the plans are {}", json!(expected)), || {
        let all = shaper.request("GET", "/v1/subscribers", "")["subscribers"].take();
        let in_force =
            all.as_array().unwrap().iter().map(|it| json!([it["download"], it["suspended"]]));
        in_force.eq(expected.iter().cloned())
    });
}

#[test]
#[ignore = "needs root"]
fn each_bill_is_what_was_delivered() {
    let (pair, random) = (Pair::create(), &mut Rng::with_seed(1));
    pair.receiver.ip("route add 10.0.0.0/24 via 192.0.2.1");
    let lines = Vec::from_iter((1..=SUBSCRIBERS).map(|n| {
        let address = format!("10.0.0.{n}");
        pair.sender.ip(&format!("address add {address} dev eth0"));
        [
            Udp::new(&pair.receiver, &pair.sender, &format!("{address}:0")),
            pair.udp_from(&address, "192.0.2.2:0"),
        ]
    }));
    let (mut shaper, mut customers) =
        (shaper(&pair.receiver), vec![Customer::default(); SUBSCRIBERS]);
    shaper.write_policy(&format!("[daemon]\ntimezone = '{ZONE}'{SECTIONS}"));
    shaper.write("plans.csv", export(&customers));
    let first: Timestamp = "2026-09-30T16:00Z".parse().unwrap();
    let time_of =
        |hour: u64| (first + SignedDuration::from_hours(hour as i64)).in_tz(ZONE).unwrap();
    let month_of =
        |hour| MONTHS.iter().position(|it| time_of(hour).to_string().starts_with(it)).unwrap();
    let in_utc = |hour| time_of(hour).timestamp().strftime("%F %T").to_string();
    let clock = WallClock::new(&shaper, &in_utc(0));
    clock.start(&mut shaper, RUN);

    // Each datagram carries its hour.
    let (mut delivered, mut cut_off) = ([[[0; 2]; SUBSCRIBERS]; 3], BTreeSet::new());
    let mut collect = |cut_off: &BTreeSet<_>| {
        for (n, side) in (0..SUBSCRIBERS).flat_map(|n| [(n, 0), (n, 1)]) {
            for hour in lines[n][side].received() {
                assert!(!cut_off.contains(&(hour, n)), "c{n} got through in hour {hour}");
                delivered[month_of(hour)][n][side] += FRAME as u64;
            }
        }
        delivered
    };
    for hour in 1..32 * 24 {
        // Other saves come when they come, but those at the turn of a month have to be waited for.
        let is_near_a_turn = month_of(hour - 1) != month_of(hour + 1);
        if is_near_a_turn {
            clock.advance(&shaper, &in_utc(hour))
        } else {
            clock.set(&in_utc(hour))
        }
        let is_broken = hour % 17 == 0;
        if is_broken {
            shaper.write("plans.csv", broken(&export(&customers), random));
            shaper.fails("apply policy.toml", 2, &[]);
        } else {
            customers[random.usize(..SUBSCRIBERS)].change_in_billing(random);
            shaper.write("plans.csv", export(&customers));
            shaper.ok("apply policy.toml");
        }
        if hour % 3 == 0 {
            let n = random.usize(..SUBSCRIBERS);
            shaper.ok(&format!("set c{n} {}", customers[n].call_the_desk(random)));
        }
        wait_for_plans(&shaper, &customers, &time_of(hour));

        // Some of these fall on a broken export.
        let upset = [(68, SIGTERM), (51, SIGKILL), (97, SIGTERM), (131, SIGKILL)].into_iter();
        let upset = upset.filter(|_| !is_near_a_turn).find(|it| hour % it.0 == 0).map(|it| it.1);
        if upset == Some(SIGKILL) {
            shaper.stop(SIGKILL);
        }
        for n in [0; 4].map(|_| random.usize(..SUBSCRIBERS)) {
            cut_off.extend(customers[n].is_suspended().then_some((hour, n)));
            (0..9).for_each(|_| lines[n].iter().for_each(|line| line.send(hour, FRAME)));
        }
        if upset == Some(SIGTERM) {
            assert!(shaper.stop(SIGTERM).success());
        }
        if upset.is_some() {
            clock.start(&mut shaper, RUN);
            wait_for_plans(&shaper, &customers, &time_of(hour));
        }
        assert_eq!(
            shaper.request("GET", "/v1/status", "")["refused_reload"].is_object(),
            is_broken,
            "{hour}"
        );
        collect(&cut_off);
    }

    let bills = MONTHS.map(|month| shaper.json(&format!("usage --month {month}")));
    assert_eq!(
        [&bills[1]["since"], &bills[1]["until"]],
        ["2026-09-30T22:00:00Z", "2026-10-31T23:00:00Z"]
    );
    let of = |bill: &Json, n: usize, side: usize, verdict: &str| {
        let account =
            bill["accounts"].as_array().unwrap().iter().find(|it| it["name"] == format!("c{n}"));
        account.map_or(0, |it| it["directions"][side][verdict]["bytes"].as_u64().unwrap())
    };
    let billed = bills
        .each_ref()
        .map(|bill| std::array::from_fn(|n| [0, 1].map(|side| of(bill, n, side, "passed"))));
    assert_eq!(billed, collect(&cut_off));
    assert!((0..SUBSCRIBERS).all(|n| billed[1][n][0] > 0 && of(&bills[1], n, 0, "dropped") > 0));
    let csv = shaper.ok("usage c0 --month 2026-10 --csv");
    assert!(
        csv.contains(&format!("T23:00:00Z,{},", billed[1][0][0])) && csv.lines().count() == 3,
        "{csv}"
    );
}
