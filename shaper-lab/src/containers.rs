//! A container runtime: CNI's own client `cnitool`, with the reference plugins.
//!
//! The bridge is 192.0.2.1, and containers get the addresses after that in turn.

use std::{
    env, fs,
    io::Write,
    os::unix::{fs::symlink, process::CommandExt},
    path::PathBuf,
    process::{Command, Output, Stdio},
};

use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
};
use serde_json::{Value as Json, json};
use tempfile::TempDir;

use crate::{
    net::{Namespace, stdout_of},
    shaper::Shaper,
};

pub const NETWORK: &str = "lab";
/// Where Debian has them.
const REFERENCE_PLUGINS: &str = "/usr/lib/cni";

pub struct Runtime<'a> {
    pub host: &'a Namespace,
    run_dir: PathBuf,
    folder: TempDir,
    version: &'static str,
    plugins: [Json; 2],
}

pub struct Pod {
    pub namespace: Namespace,
    /// Within the Kubernetes namespace `shop`.
    pub name: String,
    /// What its annotations ask for, as `runtimeConfig.bandwidth`.
    pub bandwidth: Json,
}

impl Pod {
    pub fn new(name: &str, bandwidth: Json) -> Self {
        let namespace = Namespace::create();
        keep_quiet(&namespace);
        Self { namespace, name: name.into(), bandwidth }
    }

    pub fn path(&self) -> String {
        format!("/run/netns/{}", self.namespace.name)
    }
}

/// So that a test's packets are the only ones that count.
fn keep_quiet(namespace: &Namespace) {
    namespace.sysctl("net.ipv6.conf.default.disable_ipv6", "1");
    namespace.sysctl("net.ipv4.igmp_link_local_mcast_reports", "0");
}

impl<'a> Runtime<'a> {
    /// Its network has shaper after the bridge, with no keys but those that any test needs.
    pub fn new(shaper: &Shaper<'a>) -> Self {
        let folder = TempDir::new().unwrap();
        symlink(fs::canonicalize(&shaper.program).unwrap(), folder.path().join("shaper")).unwrap();
        keep_quiet(shaper.namespace);
        let ipam =
            json!({"type": "host-local", "subnet": "192.0.2.0/24", "dataDir": folder.path()});
        let bridge = json!({"type": "bridge", "bridge": "cni0", "isGateway": true, "ipam": ipam});
        let mut runtime = Self {
            host: shaper.namespace,
            run_dir: shaper.path("run"),
            folder,
            version: "",
            plugins: [bridge, Json::Null],
        };
        runtime.configure("1.0.0", json!({"type": "shaper"}));
        runtime
    }

    /// `plugin` comes after the bridge.
    pub fn configure(&mut self, version: &'static str, mut plugin: Json) {
        plugin["capabilities"] = json!({"bandwidth": true});
        plugin["runDir"] = json!(self.run_dir);
        (self.version, self.plugins[1]) = (version, plugin);
        let list = json!({"cniVersion": version, "name": NETWORK, "plugins": self.plugins});
        fs::write(self.folder.path().join("lab.conflist"), list.to_string()).unwrap();
    }

    /// Gives the result of the last plugin.
    #[track_caller]
    pub fn add(&self, pod: &Pod) -> Json {
        serde_json::from_str(&stdout_of(self.call("add", pod))).unwrap()
    }

    #[track_caller]
    pub fn del(&self, pod: &Pod) {
        stdout_of(self.call("del", pod));
    }

    /// Runs `add`, `check` or `del` for the whole network.
    pub fn call(&self, verb: &str, pod: &Pod) -> Output {
        let Some(cnitool) = env::var_os("SHAPER_CNITOOL") else {
            return self.call_in_turn(verb, pod);
        };
        let mut command = self.command(cnitool.into(), pod);
        command.args([verb, NETWORK, &pod.path()]).env("NETCONFPATH", self.folder.path());
        command.env("CAP_ARGS", json!({"bandwidth": pod.bandwidth}).to_string());
        // It has no option for its cache, which is in /var/lib/cni.
        let (folder, none) = (self.folder.path().to_owned(), None::<&str>);
        let hide_the_hosts_cache = move || {
            unshare(CloneFlags::CLONE_NEWNS)?;
            mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_SLAVE, none)?;
            Ok(mount(Some(&folder), "/var/lib", none, MsFlags::MS_BIND, none)?)
        };
        // SAFETY: these are system calls, and nix copies short paths to the stack.
        unsafe { command.pre_exec(hide_the_hosts_cache) };
        command.output().unwrap()
    }

    /// Stands in for `cnitool`, which Debian does not have.
    fn call_in_turn(&self, verb: &str, pod: &Pod) -> Output {
        let cache = self.folder.path().join(&pod.namespace.name);
        let mut plugins = self.plugins.clone();
        if verb == "del" {
            plugins.reverse();
        }
        let call = |mut config: Json| {
            let cached =
                fs::read(&cache).ok().filter(|_| verb != "add" || config["ipam"].is_null());
            config["prevResult"] =
                cached.map_or(Json::Null, |it| serde_json::from_slice(&it).unwrap());
            config["runtimeConfig"] = json!({"bandwidth": pod.bandwidth});
            (config["cniVersion"], config["name"]) = (self.version.into(), NETWORK.into());
            let plugin = self.plugin(config["type"].as_str().unwrap(), &verb.to_uppercase(), pod);
            let output = feed(plugin, &config.to_string());
            if verb == "add" && output.status.success() {
                fs::write(&cache, &output.stdout).unwrap();
            }
            output
        };
        let [first, second] = plugins;
        let output = call(first);
        if output.status.success() { call(second) } else { output }
    }

    /// One plugin, with the variables that a runtime sets.
    pub fn plugin(&self, name: &str, verb: &str, pod: &Pod) -> Command {
        let folder = if name == "shaper" { self.folder.path() } else { REFERENCE_PLUGINS.as_ref() };
        let mut command = self.command(folder.join(name), pod);
        command.env("CNI_COMMAND", verb).env("CNI_CONTAINERID", &pod.namespace.name);
        command.env("CNI_NETNS", pod.path());
        command
    }

    fn command(&self, program: PathBuf, pod: &Pod) -> Command {
        let mut command = self.host.command(program);
        let arguments = format!("IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME={}", pod.name);
        command.env("CNI_ARGS", arguments).env("CNI_IFNAME", "eth0");
        command.env("CNI_PATH", format!("{}:{REFERENCE_PLUGINS}", self.folder.path().display()));
        command
    }
}

/// Runs a plugin with `config` on its stdin.
pub fn feed(mut plugin: Command, config: &str) -> Output {
    plugin.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = plugin.spawn().unwrap();
    child.stdin.take().unwrap().write_all(config.as_bytes()).unwrap();
    child.wait_with_output().unwrap()
}
