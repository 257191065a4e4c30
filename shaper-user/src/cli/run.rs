//! `shaper run`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use shaper_datapath::{host, host::netlink::Netlink};
use shaper_policy::{
    Interface, Policy, Source,
    model::{
        settings::{Listen, MaxFlows, SettingKeys},
        web::Web,
    },
    syntax::{
        problems::suggest,
        values::{Glob, Hook, OnExit},
    },
};

use super::{
    flags::{PolicyFlags, policy_from},
    global::Global,
    web::WebFlags,
};
#[cfg(feature = "fleet")]
use crate::fleet::membership::Membership;
use crate::{
    api::server::{self, Ports},
    daemon,
    daemon::Start,
};

#[derive(clap::Args)]
pub struct Run {
    /// The interfaces to limit; * and ? are wildcards
    #[arg(value_name = "IFACE", required_unless_present = "config")]
    interfaces: Vec<Glob>,
    /// A policy file in place of interfaces and flags; SIGHUP reads it again
    #[arg(long, value_name = "FILE", conflicts_with_all = ["interfaces", "hook", "max_flows", "on_exit", "metrics", "replace_qdisc", "bypass"])]
    config: Option<PathBuf>,
    /// If the files are refused or have lost many subscribers, enforce the last policy that was good
    #[arg(long, requires = "config")]
    or_last_good: bool,
    /// Where to attach for incoming packets: auto, xdp, xdp-generic or tc [default: auto]
    #[arg(long, help_heading = "On each interface")]
    hook: Option<Hook>,
    /// How many buckets are tracked at once [default: 262144]
    #[arg(long, value_name = "N", help_heading = "The daemon")]
    max_flows: Option<MaxFlows>,
    /// When the daemon stops, `detach` lifts the limits and `keep` leaves them in force [default: detach]
    #[arg(long, value_name = "CHOICE", help_heading = "The daemon")]
    on_exit: Option<OnExit>,
    /// Serve Prometheus metrics here, such as on 127.0.0.1:9469
    #[arg(long, value_name = "ADDRESS", help_heading = "The daemon")]
    metrics: Option<Listen>,
    /// Let `delay` replace a qdisc that somebody has configured; it is put back afterwards
    #[arg(long, help_heading = "On each interface")]
    replace_qdisc: bool,
    /// On a port of a two-port bridge: forward between the ports in the driver
    #[arg(long, help_heading = "On each interface")]
    bypass: bool,
    #[command(flatten)]
    web: WebFlags,
    #[command(flatten)]
    flags: PolicyFlags,
}

impl Run {
    pub fn run(self, global: &Global) -> Result<()> {
        let policy = match &self.config {
            Some(file) => self.flags.refuse_beside_file().map(|()| policy_from(file))?,
            None => Ok(self.policy_of_flags()?),
        };
        let file = self.config.map(std::path::absolute).transpose()?;
        let fleet = match &policy {
            Ok(policy) => policy.fleet.clone(),
            Err(_) if self.or_last_good => {
                file.as_ref().and_then(|it| Source::open(it).ok()?.fleet())
            }
            Err(problems) => return Err(problems.clone().into()),
        };
        let (run_dir, data_dir) = (global.run_dir()?, global.data_dir());
        #[cfg(feature = "fleet")]
        let membership = fleet
            .as_ref()
            .map(|fleet| Membership::new(fleet, global.client()?, &data_dir))
            .transpose()?;
        let (or_last_good, diagnose) = (self.or_last_good, global.verbose);
        let folder = file.as_ref().map(|it| it.with_file_name("")).unwrap_or_default();
        let bind = |Policy { settings, .. }: &Policy| {
            Ports::bind(
                settings.metrics,
                Web::from(self.web).or(settings.web.clone().within(&folder)),
            )
        };
        let start = Start { run_dir, data_dir, file, or_last_good, fleet, diagnose };
        daemon::run(start, policy, bind, |listeners, daemon, _events| {
            server::serve(listeners, daemon.clone())?;
            #[cfg(feature = "fleet")]
            return Ok(membership.as_ref().map(|membership| membership.start(daemon, _events)));
            #[cfg(not(feature = "fleet"))]
            Ok(())
        })
    }

    fn policy_of_flags(&self) -> Result<Policy> {
        let Self { max_flows, on_exit, metrics, replace_qdisc, bypass, .. } = *self;
        let settings = SettingKeys { max_flows, on_exit, metrics, ..SettingKeys::default() }.into();
        let hook = self.hook.unwrap_or(Hook::Auto);
        let interface = |name| Interface { hook, replace_qdisc, bypass, ..Interface::named(name) };
        let interfaces = self.interfaces.iter().cloned().map(interface).collect();
        let policy = self.flags.policy(interfaces, settings, host::lack_of_fq)?;
        self.interfaces
            .iter()
            .filter(|name| name.is_literal())
            .try_for_each(|name| find_device(&name.0).map(drop))?;
        Ok(policy)
    }
}

pub fn find_device(name: &str) -> Result<host::netlink::Device> {
    let devices = Netlink::open()?.devices()?;
    match devices.iter().find(|device| device.names().any(|it| it == name)) {
        Some(device) => Ok(device.clone()),
        None => bail!(
            "there is no interface `{name}`; {}",
            suggest(name, devices.iter().map(|it| it.name.as_str()))
        ),
    }
}
