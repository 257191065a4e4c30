//! Random changes, and the model of what they have made of the policy.

use std::{collections::BTreeMap, path::Path};

use fastrand::Rng;
use serde_json::{Value as Json, json};

use super::streams::{FIRST_RATE, Limit, PLAIN, Stream};
use crate::shaper::{Shaper, request};

const BANS: [&str; 4] = ["ban-a", "ban-b", "ban-c", "ban-d"];

/// All that changes can alter, by the name of the rule.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The port that each drops.
    pub bans: BTreeMap<&'static str, u16>,
    pub rates: BTreeMap<&'static str, f64>,
    pub granted: BTreeMap<&'static str, u64>,
}

/// A request, and the settings that it leads to.
#[derive(Debug)]
pub struct Change {
    method: &'static str,
    target: String,
    body: Json,
    pub result: Settings,
}

fn having(limit: Limit, streams: &[Stream]) -> impl Iterator<Item = &Stream> {
    streams.iter().filter(move |it| it.limit == limit)
}

impl Settings {
    pub fn at_first(streams: &[Stream]) -> Self {
        Self {
            bans: BTreeMap::new(),
            rates: having(Limit::Retuned, streams).map(|it| (it.name, FIRST_RATE)).collect(),
            granted: having(Limit::Quota, streams).map(|it| (it.name, 0)).collect(),
        }
    }

    pub fn reported_by(shaper: &Shaper, streams: &[Stream]) -> Self {
        let policy = shaper.request("GET", "/v1/policy", "");
        let rules = policy["policy"]["rule"].as_array().unwrap();
        let rule = |name: &str| rules.iter().find(|it| it["name"] == name);
        let port = |name| Some((name, rule(name)?["dport"].as_u64().unwrap() as u16));
        let rate = |stream: &Stream| {
            let rate = rule(stream.name).unwrap()["rate"].as_str().unwrap();
            (stream.name, rate.strip_suffix(" pps").unwrap().parse().unwrap())
        };
        let granted = |it: &Stream| (it.name, quota(shaper, it)["granted"].as_u64().unwrap());
        Self {
            bans: BANS.into_iter().filter_map(port).collect(),
            rates: having(Limit::Retuned, streams).map(rate).collect(),
            granted: having(Limit::Quota, streams).map(granted).collect(),
        }
    }

    /// Adds, moves or removes a ban. A new one goes among the other rules, and shifts them.
    pub fn change_ban(&self, random: &mut Rng) -> Change {
        let (name, port) = (BANS[random.usize(..BANS.len())], random.u16(2000..));
        let (next, removes) = (PLAIN[random.usize(..PLAIN.len())].name, random.bool());
        let (mut result, target) = (self.clone(), format!("/v1/rules/{name}"));
        if result.bans.insert(name, port).is_none() {
            let body = json!({"dport": port, "action": "drop"});
            Change { method: "PUT", target: format!("{target}?before={next}"), body, result }
        } else if removes {
            result.bans.remove(name);
            Change { method: "DELETE", target, body: json!({}), result }
        } else {
            Change { method: "PATCH", target, body: json!({"dport": port}), result }
        }
    }

    pub fn change_rate(&self, random: &mut Rng) -> Change {
        let (name, pps) = (*random.choice(self.rates.keys()).unwrap(), random.u8(5..60).into());
        let mut result = self.clone();
        result.rates.insert(name, pps);
        let body = json!({"rate": format!("{pps}pps")});
        Change { method: "PATCH", target: format!("/v1/rules/{name}"), body, result }
    }

    /// There is none in a policy with no quota.
    pub fn grant(&self, random: &mut Rng) -> Option<Change> {
        let (name, packets) = (*random.choice(self.granted.keys())?, random.u64(1..20));
        let mut result = self.clone();
        *result.granted.get_mut(name).unwrap() += packets;
        let key = if name.ends_with("-src") { "&key=192.0.2.1" } else { "" };
        let target = format!("/v1/quotas/grant?rule={name}&amount={packets}%20packets{key}");
        Some(Change { method: "POST", target, body: json!({}), result })
    }
}

impl Change {
    pub fn ask(&self, socket: &Path) -> Option<(u16, Json)> {
        request(socket, self.method, &self.target, &self.body.to_string())
    }
}

pub fn quota(shaper: &Shaper, stream: &Stream) -> Json {
    shaper.request("GET", &format!("/v1/quotas?rule={}", stream.name), "")["quotas"][0].take()
}
