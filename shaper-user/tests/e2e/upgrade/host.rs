//! A host on which the released daemon has state of every kind, and the check that all of it is kept.

use std::{collections::BTreeSet, fs, path::Path, process::Command};

use jiff::Timestamp;
use serde_json::Value as Json;
use shaper_lab::{
    flood::flood_during,
    net::{Pair, stdout_of},
    shaper::Shaper,
    traffic::Udp,
    wait_until,
};

use super::assert_includes;

pub const RUN: &str = "--config policy.toml";
const FRAME: usize = 1000;
/// What each limit lets through, in all the time that a test can take.
const ALLOWED: u64 = 10;

/// The fields of a rule for each kind of limit. [`Plan::limits`] adds three more.
const LIMITS: [(&str, &str); 8] = [
    ("flow", "rate = '1/hour'\ncapacity = 9"),
    ("flow6", "rate = '8bit'\ncapacity = '9kB'"),
    ("all", "per = 'all'\nrate = '1/hour'\ncapacity = 9"),
    ("interface", "per = 'interface'\nrate = '1/hour'\ncapacity = 9"),
    ("egress", "direction = 'egress'\nper = 'dst'\nrate = '1/hour'\ncapacity = 9"),
    ("keyed-quota", "per = 'src'\nquota = '10kB/7d'"),
    ("interface-quota", "per = 'interface'\nquota = '10 packets/7d'"),
    ("own-quota", "per = 'all'\nquota = '10 packets/7d'"),
];

/// Traffic that meets one rule or subscriber.
struct Stream {
    name: String,
    udp: Udp,
    sent: u64,
    allowed: u64,
}

impl Stream {
    fn send(&mut self, packets: u64) {
        (0..packets).for_each(|_| self.udp.send(0, FRAME));
        self.sent += packets;
    }
}

pub struct Host<'a> {
    pub shaper: Shaper<'a>,
    /// Their limits are partly used, and see no packet during the upgrade.
    idle: Vec<Stream>,
    /// Their limits are used up, but for those that let everything pass.
    flooded: Vec<Stream>,
    config: Json,
    status: Json,
    quotas: Json,
    /// The release's, which must not leak.
    maps: BTreeSet<u64>,
}

impl<'a> Host<'a> {
    pub fn create(old: &Path, pair: &'a Pair, hook: &str) -> Self {
        let mut shaper = Shaper::new(old, &pair.receiver);
        let mut plan = Plan::new(pair, hook);
        let (mut idle, mut flooded) = (plan.limits("idle"), plan.limits("flooded"));
        for (name, per) in [("open-keyed", "src"), ("open-own", "all")] {
            let fields = format!("per = '{per}'\nrate = '100gbit'\nquota = '1TB/7d'");
            flooded.push(Stream { allowed: u64::MAX, ..plan.rule(name.into(), &fields) });
        }
        flooded.push(Stream { allowed: 0, ..plan.stream("ban".into(), "192.0.2.2:9") });
        shaper.write("plans.csv", plan.subscribers);
        shaper.write_policy(&plan.sections);
        shaper.start(RUN);

        shaper.write("banned.txt", "192.0.2.1");
        shaper.ok("add ban --src-file banned.txt --dport 9 --action drop");
        shaper.ok("set idle-subscriber --upload 5mbit");
        shaper.ok("set open-own --rate 200gbit --for 1h");
        shaper.ok("add unconfirmed --dport 10 --action drop --confirm-within 1h");
        idle.iter_mut().for_each(|stream| stream.send(4));
        flooded.iter_mut().for_each(|stream| stream.send(ALLOWED + 2));
        for stream in idle.iter().chain(&flooded) {
            shaper.settled(&stream.name, stream.sent);
        }
        shaper.ok("quota grant open-keyed 5GB --key 192.0.2.1");
        shaper.ok("quota grant open-own 7GB");

        let [config, status, quotas] = ["policy", "status", "quotas"]
            .map(|report| shaper.request("GET", &format!("/v1/{report}"), ""));
        let maps = pinned_maps(&layouts(&shaper)[0]);
        Self { shaper, idle, flooded, config, status, quotas, maps }
    }

    /// Runs `work` under a flood, with this version as the program.
    pub fn upgrade(&mut self, work: impl FnOnce(&mut Shaper)) {
        self.shaper.program = crate::this_version().into();
        let send = || self.flooded.iter_mut().for_each(|stream| stream.send(1));
        flood_during(300.0, send, || work(&mut self.shaper));
    }

    #[track_caller]
    pub fn assert_all_is_kept(mut self) {
        self.assert_changes_are_kept();
        self.assert_quotas_are_kept();
        for stream in self.idle.iter_mut().chain(&mut self.flooded) {
            stream.send(ALLOWED);
            let (name, passed) = (&stream.name, stream.sent.min(stream.allowed));
            println!("{name} has been sent {} packets", stream.sent);
            stream.udp.expect(passed);
            assert_eq!(self.shaper.settled(name, stream.sent)[0], passed, "{name}");
            assert_eq!(self.shaper.rule(name)["passed"]["bytes"], passed * FRAME as u64, "{name}");
        }
        for (name, reason) in [("flow", "overflow"), ("pool", "pool"), ("own-quota", "quota_spent")]
        {
            let rule = self.shaper.rule(&format!("flooded-{name}"));
            assert_eq!(rule["reasons"][reason], rule["dropped"]["packets"], "{rule}");
        }
        let pools = self.shaper.request("GET", "/v1/stats?rule=ban", "")["pools"].take();
        let passed = pools.as_array().unwrap().iter().map(|it| it["passed"]["packets"].as_u64());
        assert_eq!(passed.sum::<Option<u64>>(), Some(2 * ALLOWED), "{pools}");
        self.assert_old_maps_are_freed();
    }

    fn assert_changes_are_kept(&self) {
        let config = self.shaper.request("GET", "/v1/policy", "");
        assert_includes(&config["policy"], &self.config["policy"]);
        let status = self.shaper.request("GET", "/v1/status", "");
        for deadline in ["/confirm_within_seconds", "/temporary/0/seconds_left"] {
            let [before, after] =
                [&self.status, &status].map(|it| it.pointer(deadline).and_then(Json::as_f64));
            assert!(Some(3000.0) < after && after < before, "{deadline}: {before:?}, {after:?}");
        }
    }

    pub fn assert_quotas_are_kept(&self) {
        let quotas = self.quotas["quotas"].as_array().unwrap();
        let now = self.shaper.request("GET", "/v1/quotas", "")["quotas"].take();
        assert_eq!([quotas.len(), now.as_array().unwrap().len()], [8, 8], "{now}");
        for before in quotas {
            let after = now.as_array().unwrap().iter().find(|it| it["rule"] == before["rule"]);
            let after = after.unwrap();
            let open = self.flooded.iter().filter(|it| it.allowed == u64::MAX);
            let mut growing = open.filter(|it| it.name == before["rule"]);
            let used = growing.next().map(|it| (it.sent * FRAME as u64).into());
            assert_eq!(&after["used"], used.as_ref().unwrap_or(&before["used"]), "{after}");
            for key in ["key", "allowance", "granted"] {
                assert_includes(&after[key], &before[key]);
            }
            let [was, is] = [before, after].map(|it| {
                it["resets_at"].as_str().unwrap().parse::<Timestamp>().unwrap().as_second()
            });
            assert!(was.abs_diff(is) <= 1, "{before} became {after}");
        }
    }

    /// An old map may live on only if it is pinned in the layout in force.
    fn assert_old_maps_are_freed(&self) {
        wait_until("one layout is left", || layouts(&self.shaper).len() == 1);
        let current = pinned_maps(&layouts(&self.shaper)[0]);
        for id in self.maps.difference(&current).map(u64::to_string) {
            let exists = || Command::new("bpftool").args(["map", "show", "id", &id]).output();
            wait_until("the old maps are freed", || !exists().unwrap().status.success());
        }
    }
}

/// The folders of pinned maps.
pub fn layouts(shaper: &Shaper) -> Vec<std::path::PathBuf> {
    let entries = fs::read_dir(shaper.path("run/bpf")).unwrap().map(|it| it.unwrap().path());
    entries.filter(|path| path.is_dir() && !path.ends_with("links")).collect()
}

fn pinned_maps(folder: &Path) -> BTreeSet<u64> {
    let pins = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path());
    let script: String = pins.map(|pin| format!("map show pinned {}\n", pin.display())).collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, script).unwrap();
    let shown = Command::new("bpftool").args(["--json", "batch", "file"]).arg(file.path()).output();
    let shown: Vec<Json> = serde_json::from_str(&stdout_of(shown.unwrap())).unwrap();
    shown.iter().map(|it| it["output"]["id"].as_u64().unwrap()).collect()
}

/// A policy in the making, with a stream for each of its entries.
struct Plan<'a> {
    pair: &'a Pair,
    sections: String,
    subscribers: String,
    entries: u16,
}

impl<'a> Plan<'a> {
    fn new(pair: &'a Pair, hook: &str) -> Self {
        let sections = format!(
            "hook = '{hook}'\n[daemon]\nmax_flows = 4096\nmax_quota_keys = 1000
             [[subscribers]]\nfile = 'plans.csv'\ncapacity = '9kB'\n"
        );
        Self { pair, sections, subscribers: "name,addresses,download,upload\n".into(), entries: 0 }
    }

    fn limits(&mut self, set: &str) -> Vec<Stream> {
        self.sections += &format!("[[pool]]\nname = '{set}'\nrate = '1/hour'\ncapacity = 9\n");
        let pool = format!("pool = '{set}'\npriority = 0");
        let rules = LIMITS.into_iter().chain([("pool", pool.as_str())]);
        let mut streams =
            Vec::from_iter(rules.map(|(name, fields)| self.rule(format!("{set}-{name}"), fields)));
        // Its bucket has the default capacity, which is ten packets.
        let ceiling = self.rule(format!("{set}-ceiling"), "rate = '1gbit'\npacket_rate = '1/hour'");
        streams.push(Stream { allowed: ALLOWED + 1, ..ceiling });
        streams.push(self.subscriber(format!("{set}-subscriber")));
        streams
    }

    fn rule(&mut self, name: String, fields: &str) -> Stream {
        let port = 1000 + self.entries;
        self.sections += &format!("[[rule]]\nname = '{name}'\ndport = {port}\n{fields}\n");
        let address = match name.rsplit('-').next() {
            Some("egress") => "192.0.2.1",
            Some("flow6") => "[2001:db8::2]",
            _ => "192.0.2.2",
        };
        self.stream(name, &format!("{address}:{port}"))
    }

    fn subscriber(&mut self, name: String) -> Stream {
        let address = format!("192.0.2.{}", 100 + self.entries);
        self.subscribers += &format!("{name},{address},8bit,8bit\n");
        self.pair.receiver.ip(&format!("address add {address}/24 dev eth0"));
        self.pair.sender.ip(&format!("neighbour add {address} lladdr 02:00:00:00:00:02 dev eth0"));
        self.stream(name, &format!("{address}:5000"))
    }

    fn stream(&mut self, name: String, to: &str) -> Stream {
        let Pair { sender, receiver } = self.pair;
        let udp = match to.starts_with("192.0.2.1:") {
            true => Udp::new(receiver, sender, to),
            false => Udp::new(sender, receiver, to),
        };
        self.entries += 1;
        Stream { name, udp, sent: 0, allowed: ALLOWED }
    }
}
