//! The packages under systemd. `cargo xtask release-check service` runs these two in a VM, one in each boot.

use std::{env, fs, net::UdpSocket, process::Command, time::Instant};

use serde_json::Value as Json;
use shaper_lab::{
    flood::flood_during,
    net::{Namespace, stdout_of},
    traffic::Udp,
    wait_until,
};

const POLICY_FILE: &str = "/etc/shaper/policy.toml";
const POLICY: &str = "[[interface]]\nname = 'e*'
    [[rule]]\nname = 'full'\ndport = 5000\nrate = '1/hour'\ncapacity = 9
    [[rule]]\nname = 'metered'\ndport = 5001\nper = 'src'\nquota = '1000000 packets/7d'\n";
/// Tells the second boot what the first has sent.
const SENT_FILE: &str = "/var/lib/sent";

#[track_caller]
fn run(line: &str) -> String {
    let mut words = line.split_whitespace();
    stdout_of(Command::new(words.next().unwrap()).args(words).output().unwrap())
}

#[track_caller]
fn report(command: &str) -> Json {
    serde_json::from_str(&run(&format!("shaper --json {command}"))).unwrap()
}

/// With no lists of other packages, which take the emulator minutes to read.
fn apt(arguments: &str) -> String {
    let options = "-o Dir::Etc::SourceList=/dev/null -o Dir::Etc::SourceParts=/dev/null \
                   -o Dpkg::Options::=--force-confold";
    run(&format!("apt-get --yes {options} {arguments}"))
}

fn dnf(arguments: &str) {
    run(&format!("dnf --assumeyes --releasever=1 --disablerepo=* --nogpgcheck {arguments}"));
}

fn main_pid() -> String {
    run("systemctl show --value --property MainPID shaper").trim().into()
}

fn quota_used() -> u64 {
    report("quota show")["quotas"][0]["used"].as_u64().unwrap()
}

/// A neighbour on `eth0` that sends to both rules.
struct Traffic {
    full: Udp,
    metered: Udp,
    sent: u64,
    _neighbour: Namespace,
}

impl Traffic {
    fn connect() -> Self {
        let is_guest = fs::exists("/run/result").unwrap() && env::var_os("SHAPER_DEB").is_some();
        assert!(
            is_guest,
            "this test changes its host: run it with `cargo xtask release-check service`"
        );
        let neighbour = Namespace::create();
        let name = &neighbour.name;
        run(&format!(
            "ip link add eth0 up address 02:00:00:00:00:02 type veth peer eth0 netns {name}"
        ));
        run("ip address add 192.0.2.2/24 dev eth0");
        neighbour.ip("link set eth0 up; address add 192.0.2.1/24 dev eth0;
             neighbour add 192.0.2.2 lladdr 02:00:00:00:00:02 dev eth0");
        wait_until("the veth is up", || neighbour.run("ip -brief link show eth0").contains(" UP "));
        let [full, metered] = [5000, 5001].map(|port| {
            let to = UdpSocket::bind(("192.0.2.2", port)).unwrap();
            let from = neighbour.within(|| UdpSocket::bind("192.0.2.1:0").unwrap());
            from.connect(to.local_addr().unwrap()).unwrap();
            to.set_nonblocking(true).unwrap();
            Udp { from, to }
        });
        Self { full, metered, sent: 0, _neighbour: neighbour }
    }

    /// Every packet for `metered` has to arrive.
    fn send(&mut self, packets: u64) {
        for _ in 0..packets {
            self.full.send(0, 100);
            self.metered.send(0, 100);
            self.metered.expect(1);
            self.sent += 1;
        }
    }

    fn assert_ten_of_twelve_pass(&mut self) {
        self.send(12);
        self.full.expect(10);
    }

    /// With the bucket full, no packet may pass it or go uncounted during `work`.
    #[track_caller]
    fn assert_no_gap(&mut self, what: &str, work: impl FnOnce()) {
        let start = Instant::now();
        flood_during(100.0, || self.send(1), work);
        println!("{what}: {:.0?}, {} packets so far", start.elapsed(), self.sent);
        assert_eq!(self.full.received().len(), 0, "{what} has left a gap");
        assert_eq!(report("stats")["rules"][0]["dropped"]["packets"], self.sent - 10, "{what}");
        assert_eq!(quota_used(), self.sent, "{what}");
    }

    #[track_caller]
    fn assert_no_gap_between_daemons(&mut self, what: &str, work: impl FnOnce()) {
        let before = main_pid();
        self.assert_no_gap(what, || {
            work();
            wait_until("another daemon is ready", || {
                let state = run("systemctl show --value --property ActiveState shaper");
                state.trim() == "active" && ![&before, "0"].contains(&main_pid().as_str())
            });
        });
        assert_eq!(report("status")["pinned"], true);
        assert!(run("shaper config").contains("live"), "{what} has lost a change");
    }

    #[track_caller]
    fn assert_unlimited(&self) {
        (0..20).for_each(|_| self.full.send(0, 100));
        self.full.expect(20);
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        if std::thread::panicking() {
            Command::new("journalctl").args(["--no-pager", "--unit=shaper*"]).status().ok();
        }
    }
}

#[test]
#[ignore = "needs a VM of its own"]
fn before_a_reboot() {
    let mut traffic = Traffic::connect();
    let [old, new] = ["SHAPER_RELEASED_DEB", "SHAPER_DEB"].map(|it| env::var(it).unwrap());
    // The emulator would take minutes to index the manuals.
    fs::write("/var/lib/dpkg/triggers/File", "").unwrap();
    apt(&format!("install {old}"));
    fs::write(POLICY_FILE, POLICY).unwrap();
    run("systemctl enable --now shaper");
    assert_eq!(report("status")["pinned"], true);
    run("shaper add live --dport 9 --action drop");
    traffic.assert_ten_of_twelve_pass();

    traffic.assert_no_gap_between_daemons("the upgrade", || {
        assert!(apt(&format!("install {new}")).contains("1 upgraded"));
    });
    traffic.assert_no_gap_between_daemons("a restart", || drop(run("systemctl restart shaper")));
    traffic.assert_no_gap_between_daemons("a kill", || {
        run("systemctl kill --signal=KILL shaper");
    });
    fs::write(
        POLICY_FILE,
        format!("{POLICY}[[rule]]\nname = 'reloaded'\ndport = 7\naction = 'drop'"),
    )
    .unwrap();
    traffic.assert_no_gap("a reload", || drop(run("systemctl reload shaper")));
    assert!(run("shaper config").contains("reloaded"));

    run("systemctl stop shaper");
    traffic.assert_unlimited();
    run("systemctl start shaper");
    traffic.assert_ten_of_twelve_pass();
    assert_eq!(quota_used(), traffic.sent);
    traffic.send(5);
    fs::write(SENT_FILE, traffic.sent.to_string()).unwrap();
}

#[test]
#[ignore = "needs a VM of its own"]
fn after_a_reboot() {
    let mut traffic = Traffic::connect();
    let sent: u64 = fs::read_to_string(SENT_FILE).unwrap().parse().unwrap();
    wait_until("eth0 is limited", || report("status")["interfaces"][0]["name"] == "eth0");
    assert_eq!(report("status")["pinned"], true);
    traffic.assert_ten_of_twelve_pass();
    assert_eq!(quota_used(), sent + 12);

    a_unit_is_found_after_each_start();

    a_broken_file_starts_the_last_good_policy();

    apt("purge shaper");
    traffic.assert_unlimited();
    the_rpm_comes_and_goes(traffic);
}

fn a_broken_file_starts_the_last_good_policy() {
    fs::write(POLICY_FILE, "[[rule").unwrap();
    run("systemctl stop shaper");
    run("systemctl start shaper");
    assert!(run("shaper config").contains("reloaded") && run("shaper status").contains("REFUSED"));
}

fn the_rpm_comes_and_goes(mut traffic: Traffic) {
    let [base, rpm] = ["SHAPER_BASE_RPM", "SHAPER_RPM"].map(|it| env::var(it).unwrap());
    run("userdel shaper");
    fs::remove_dir_all("/var/lib/shaper").unwrap();
    dnf(&format!("install {base} {rpm}"));
    fs::write(POLICY_FILE, POLICY).unwrap();
    run("systemctl enable --now shaper");
    run("shaper add live --dport 9 --action drop");
    traffic.sent = 0;
    traffic.assert_ten_of_twelve_pass();
    traffic.assert_no_gap_between_daemons("an upgrade", || dnf(&format!("reinstall {rpm}")));
    assert_eq!(fs::read_to_string(POLICY_FILE).unwrap(), POLICY);
    dnf("remove shaper");
    traffic.assert_unlimited();
}

fn a_unit_is_found_after_each_start() {
    run("shaper add backup --unit restic.service --direction both --action delay --rate 20mbit");
    let script = "for _ in {1..1200}; do echo >/dev/udp/192.0.2.1/9; sleep 0.1; done";
    fs::write("/run/restic.sh", script).unwrap();
    let sent = || report("stats backup")["rules"][0]["passed"]["packets"].as_u64();
    for _ in 0..2 {
        let before = sent();
        run("systemd-run --collect --unit=restic bash /run/restic.sh");
        wait_until("the unit's packets are counted", || sent() > before);
        run("systemctl stop restic");
    }
}
