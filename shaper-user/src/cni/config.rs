//! The plugin's configuration, which the runtime writes to stdin.
//!
//! Keys match in any case, as they do for plugins in Go. containerd relies on that: it sends
//! `IngressRate`.

use std::{io::Read, path::PathBuf};

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value as Json};
use shaper_policy::{
    model::container::{Bandwidth, Endpoint, Limits},
    syntax::problems::suggest,
};

use super::{
    environment::{Verb, is_identifier},
    error::{Code, Error, OrCode, warn},
};
use crate::{api::client::Client, state::run_dir::RunDir};

pub const LATEST_VERSION: &str = "1.1.0";
/// Chained plugins came with 0.3.0. These versions can be compared as strings.
pub const VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", LATEST_VERSION];

const BANDWIDTH_KEYS: [&str; 4] = ["ingressRate", "ingressBurst", "egressRate", "egressBurst"];
const OWN_KEYS: [&str; 4] = ["pool", "clampWindow", "measure", "runDir"];
/// Those that the specification gives every plugin, besides all that start with `cni.dev/`.
const COMMON_KEYS: [&str; 11] = [
    "cniVersion",
    "cniVersions",
    "name",
    "type",
    "capabilities",
    "runtimeConfig",
    "args",
    "prevResult",
    "ipam",
    "ipMasq",
    "dns",
];

/// Multus adds these to every plugin of a network that has a device from a device plugin.
const MULTUS_KEYS: [&str; 2] = ["deviceID", "pciBusID"];

/// For "no burst was given", runtimes send 2³¹ − 1, 2³² − 1 or about 2³⁵ bits.
const HUGE_BURST_BITS: u64 = i32::MAX as u64;

pub type Object = Map<String, Json>;

/// Each verb reads only the keys that it needs, so that a mistake which fails `ADD` does not also
/// fail the `DEL` that follows.
pub struct Config {
    pub network: String,
    keys: Object,
}

pub fn read(input: impl Read) -> Result<Object, Error> {
    const MOST_BYTES: u64 = 16_000_000;
    let mut bytes = Vec::new();
    let read = input.take(MOST_BYTES).read_to_end(&mut bytes);
    read.map_err(|error| Code::Io.because(format!("cannot read the configuration: {error}")))?;
    serde_json::from_slice(&bytes).map_err(|error| {
        Code::Undecodable.because(format!("the configuration is no JSON object: {error}"))
    })
}

impl Config {
    pub fn new(keys: Object, verb: Verb) -> Result<Self, Error> {
        let version: String = get(&keys, "cniVersion")?.unwrap_or_else(|| "0.1.0".into());
        let usable = Vec::from_iter(VERSIONS.into_iter().filter(|it| *it >= verb.since()));
        if !usable.contains(&version.as_str()) {
            let usable = usable.join(", ");
            let why = format!("cniVersion is {version}, and this command needs one of {usable}");
            return Err(Code::IncompatibleVersion.because(why));
        }
        let network = get::<String>(&keys, "name")?.filter(|name| is_identifier(name));
        let advice = "the network needs a `name` of letters, digits, `_`, `.` and `-`";
        Ok(Self { network: network.ok_or(advice).or_code(Code::InvalidConfig)?, keys })
    }

    pub fn client(&self) -> Result<Client, Error> {
        let chosen: Option<PathBuf> = get(&self.keys, "runDir")?;
        Ok(Client { socket: RunDir::new(chosen.as_deref()).or_code(Code::Io)?.socket() })
    }

    pub fn previous_result(&self) -> Result<&Json, Error> {
        let advice =
            "there is no `prevResult`: put shaper after the plugin that makes the interface";
        let result = find(&self.keys, "prevResult").filter(|result| result.is_object());
        result.ok_or(advice).or_code(Code::InvalidConfig)
    }

    /// As in the `bandwidth` plugin, if the network sets any rate or burst, all of the runtime's
    /// are ignored.
    pub fn limits(&self) -> Result<Limits, Error> {
        refuse_unknown(
            &self.keys,
            &[&BANDWIDTH_KEYS[..], &OWN_KEYS, &COMMON_KEYS, &MULTUS_KEYS].concat(),
        )?;
        let runtime: Object = get(&self.keys, "runtimeConfig")?.unwrap_or_default();
        let runtime: Object = get(&runtime, "bandwidth")?.unwrap_or_default();
        refuse_unknown(&runtime, &BANDWIDTH_KEYS)?;
        let has_any = |keys| BANDWIDTH_KEYS.iter().any(|key| find(keys, key).is_some());
        if has_any(&self.keys) && has_any(&runtime) {
            warn("the network has rates of its own, so runtimeConfig.bandwidth is ignored");
        }
        let keys = if has_any(&self.keys) { &self.keys } else { &runtime };
        Ok(Limits {
            ingress: bandwidth(keys, "ingressRate", "ingressBurst")?,
            egress: bandwidth(keys, "egressRate", "egressBurst")?,
            pool: get(&self.keys, "pool")?,
            clamp_window: get(&self.keys, "clampWindow")?,
            measure: get(&self.keys, "measure")?,
        })
    }

    /// The endpoints that `GC` is to leave, or `None` if the runtime has sent no list.
    pub fn valid_endpoints(&self) -> Result<Option<Vec<Endpoint>>, Error> {
        #[derive(Deserialize)]
        struct Attachment {
            #[serde(rename = "containerID")]
            id: String,
            ifname: String,
        }
        // The specification had the second name at first. Go writes an empty list as `null`.
        let names = ["cni.dev/valid-attachments", "cni.dev/attachments"];
        let Some(name) = names.into_iter().find(|name| self.keys.contains_key(*name)) else {
            return Ok(None);
        };
        let valid: Vec<Attachment> = get(&self.keys, name)?.unwrap_or_default();
        let endpoint =
            |Attachment { id, ifname }| Endpoint { network: self.network.clone(), id, ifname };
        Ok(Some(valid.into_iter().map(endpoint).collect()))
    }
}

/// Both values are in bits, and zero is as good as none.
fn bandwidth(keys: &Object, rate_key: &str, burst_key: &str) -> Result<Option<Bandwidth>, Error> {
    let bits = |key| get::<u64>(keys, key).map(|bits| bits.filter(|bits| *bits > 0));
    let invalid = |why| Code::InvalidConfig.because(why);
    match (bits(rate_key)?, bits(burst_key)?) {
        (None, None) => Ok(None),
        (None, Some(_)) => Err(invalid(format!("`{burst_key}` needs `{rate_key}`"))),
        (Some(rate), burst) => Ok(Some(Bandwidth {
            rate: format!("{rate}bit")
                .parse()
                .map_err(|why| invalid(format!("{rate_key}: {why}")))?,
            burst_bytes: burst.filter(|bits| *bits < HUGE_BURST_BITS).map(|bits| bits.div_ceil(8)),
        })),
    }
}

fn find<'a>(keys: &'a Object, name: &str) -> Option<&'a Json> {
    let mut given = keys.iter().filter(|(_, value)| !value.is_null());
    given.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
}

fn get<T: DeserializeOwned>(keys: &Object, name: &str) -> Result<Option<T>, Error> {
    let value = find(keys, name).map(T::deserialize).transpose();
    value.map_err(|why| Code::InvalidConfig.because(format!("{name}: {why}")))
}

fn refuse_unknown(keys: &Object, known: &[&str]) -> Result<(), Error> {
    let is_known = |key: &str| {
        key.starts_with("cni.dev/") || known.iter().any(|it| it.eq_ignore_ascii_case(key))
    };
    match keys.iter().find(|(key, value)| !is_known(key) && !value.is_null()) {
        Some((key, value)) => {
            let hint = suggest(key, known.iter().copied());
            Err(Code::UnsupportedField
                .because(format!("unknown key `{key}`, set to {value}; {hint}")))
        }
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn limits(keys: Json) -> Json {
        let config = Config { network: "n".into(), keys: Object::deserialize(keys).unwrap() };
        json!(config.limits().unwrap())
    }

    #[test]
    fn rates_and_bursts_are_in_bits() {
        let read = limits(json!({"ingressRate": 8000, "ingressBurst": 801, "egressRate": 0}));
        let ingress = json!({"rate": "8 kbit/s", "burst_bytes": 101});
        assert_eq!(read, json!({"ingress": ingress, "egress": null, "pool": null}));
    }

    #[test]
    fn the_keys_that_multus_adds_change_nothing() {
        let keys =
            json!({"egressRate": 8000, "deviceID": "0000:03:02.0", "pciBusID": "0000:03:02.0"});
        assert_eq!(limits(keys)["egress"]["rate"], "8 kbit/s");
    }

    #[test]
    fn the_huge_burst_of_each_runtime_means_none() {
        let most = u64::from(u32::MAX);
        for burst in [0, most / 2, most, most * 8 - 1, most * 8] {
            let bandwidth = json!({"EgressRate": 1_000_000, "EgressBurst": burst});
            let read = limits(json!({"runtimeConfig": {"bandwidth": bandwidth}}));
            assert_eq!(read["egress"], json!({"rate": "1 Mbit/s", "burst_bytes": null}));
        }
    }

    #[test]
    fn the_networks_rates_set_the_runtimes_aside_and_its_pool_does_not() {
        let runtime = json!({"bandwidth": {"ingressRate": 2000, "egressRate": 2000}});
        let read = limits(json!({"ingressRate": 1000, "runtimeConfig": runtime}));
        assert_eq!([&read["ingress"]["rate"], &read["egress"]], [&json!("1 kbit/s"), &Json::Null]);
        let read = limits(json!({"pool": "p", "runtimeConfig": runtime}));
        assert_eq!([&read["egress"]["rate"], &read["pool"]], ["2 kbit/s", "p"]);
    }
}
