//! `shaper doctor`. It attaches nothing, since even a try at XDP can reset a real link.

use std::fs;

use anyhow::{Result, anyhow};
use nix::sys::utsname::uname;
use serde::Serialize;
use serde_json::json;
use shaper_datapath::{
    self,
    attach::hook_selection,
    bpf::{pins, pins::Pins},
    bypass::obstacles::{Crossing, Ours},
    host,
    host::{
        netlink::{Device, Netlink},
        topology::Topology,
    },
};
use shaper_engine::{
    report::{attachment::Attachment, status::Status},
    text::counted,
};

use super::{Global, Reported, output::Table, run::find_device};
use crate::{api::client::Request, state::run_dir::RunDir};

#[derive(clap::Args)]
pub struct Arguments {
    /// The interfaces to look at [default: all but the loopback]
    #[arg(value_name = "IFACE")]
    interfaces: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Grade {
    Ok,
    Warning,
    Error,
}

#[derive(Serialize)]
struct Finding {
    check: String,
    status: Grade,
    detail: String,
    cure: Option<String>,
}

impl Finding {
    fn ok(check: &str, detail: impl Into<String>) -> Self {
        Self { check: check.into(), status: Grade::Ok, detail: detail.into(), cure: None }
    }

    fn warning(check: &str, detail: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { status: Grade::Warning, cure: Some(cure.into()), ..Self::ok(check, detail) }
    }

    fn required(check: &str, outcome: Result<String>, cure: &str) -> Self {
        match outcome {
            Ok(detail) => Self::ok(check, detail),
            Err(error) => {
                Self { status: Grade::Error, ..Self::warning(check, format!("{error:#}"), cure) }
            }
        }
    }
}

impl Arguments {
    pub fn run(self, global: &Global) -> Result<()> {
        let netlink = Netlink::open()?;
        let devices = match self.interfaces.as_slice() {
            [] => netlink.devices()?.into_iter().filter(|device| device.name != "lo").collect(),
            names => names.iter().map(|name| find_device(name)).collect::<Result<Vec<_>>>()?,
        };
        let mut findings = kernel();
        findings.push(pinning(&global.run_dir()?));
        findings.push(fq());
        findings.extend(devices.iter().flat_map(|device| interface(device, &netlink)));
        findings.extend(devices.iter().filter_map(|device| spread(device, &netlink)));
        let topology = Topology::new(netlink.devices()?);
        // The daemon knows best, since it has tried.
        let status = global.ask::<Status>(Request::get("status"));
        let attachments = status.map(|it| it.interfaces).unwrap_or_default();
        findings
            .extend(devices.iter().filter_map(|it| bypass(it, &attachments, &topology, &netlink)));

        let is_fit = findings.iter().all(|finding| finding.status != Grade::Error);
        global.report(&json!({"ok": is_fit, "findings": findings}), |_| describe(&findings))?;
        if is_fit { Ok(()) } else { Err(Reported.into()) }
    }
}

fn kernel() -> Vec<Finding> {
    let release = uname().map(|it| it.release().to_string_lossy().into_owned()).unwrap_or_default();
    let names = host::CAPABILITIES.map(|capability| capability.to_string()).join(", ");
    let capabilities = host::check_capabilities().map(|()| names.clone());
    let kernel = capabilities.is_ok().then(host::requirements::check);
    let loading = match &kernel {
        Some(Ok(())) => shaper_datapath::try_loading().map(|()| "the verifier accepts them".into()),
        Some(Err(_)) => Err(anyhow!("not tried on this kernel")),
        None => Err(anyhow!("not tried without the capabilities")),
    };
    let kernel = match kernel {
        Some(Ok(())) if shaper_datapath::attach::has_tcx() => {
            Ok(format!("Linux {release}; TC programs attach as TCX links"))
        }
        Some(Ok(())) => Ok(format!("Linux {release}; TC programs attach as clsact filters")),
        Some(Err(lack)) => Err(lack),
        None => Ok(format!("Linux {release}; what it can do shows only with the capabilities")),
    };
    let jit =
        match fs::read_to_string("/proc/sys/net/core/bpf_jit_enable").as_deref().map(str::trim) {
            Ok("0") => Some(Finding::warning(
                "jit",
                "eBPF is interpreted, which is slow",
                "sysctl net.core.bpf_jit_enable=1",
            )),
            Ok(_) => Some(Finding::ok("jit", "eBPF is compiled")),
            // Only the first network namespace shows the setting.
            Err(_) => None,
        };
    let required = [
        Finding::required("kernel", kernel, "boot a kernel that has it"),
        Finding::required(
            "capabilities",
            capabilities,
            &format!("use sudo, or AmbientCapabilities with {names}"),
        ),
        Finding::required(
            "programs",
            loading,
            "with the capabilities, `shaper -v doctor` shows the verifier's log",
        ),
    ];
    required.into_iter().chain(jit).collect()
}

fn pinning(run_dir: &RunDir) -> Finding {
    let mortal = |why: &str, cure| {
        Finding::warning("bpffs", format!("limits will not outlive the daemon: {why}"), cure)
    };
    let can_mount = caps::has_cap(None, caps::CapSet::Effective, caps::Capability::CAP_SYS_ADMIN)
        .unwrap_or(false);
    if let Some(pins) = Pins::find(run_dir.path()) {
        Finding::ok("bpffs", format!("mounted on {}", pins.root().display()))
    } else if !fs::read_to_string("/proc/filesystems").is_ok_and(|it| it.contains("\tbpf\n")) {
        mortal("the kernel has no BPF file system", "boot a kernel with CONFIG_BPF_SYSCALL")
    } else if !can_mount {
        mortal("this user cannot mount one", "run `shaper prepare --user USER` as root")
    } else if pins::has_private_mounts() {
        mortal(
            "this process has mounts of its own",
            "use `shaper --netns NAME` in place of `ip netns exec`",
        )
    } else {
        Finding::ok("bpffs", format!("will be mounted under {}", run_dir.path().display()))
    }
}

fn fq() -> Finding {
    match host::lack_of_fq() {
        None => Finding::ok("fq", "available, so rules can delay"),
        Some(lack) => {
            Finding::warning("fq", lack, "install the kernel's modules, or use action `police`")
        }
    }
}

fn interface(device: &Device, netlink: &Netlink) -> [Finding; 2] {
    let name = &device.name;
    let check = format!("{name} hook");
    let hook = match hook_selection::objection_of_device(device, || false) {
        _ if let Some(why) = hook_selection::objection_to_any(device, true) => Finding::warning(
            &check,
            format!("cannot be limited: {why}"),
            "leave it out of the policy",
        ),
        _ if device.has_xdp_program => Finding::warning(
            &check,
            "an XDP program is attached; unless it is shaper's, `auto` takes TC",
            format!("for XDP, remove that program; `bpftool net show dev {name}` names it"),
        ),
        Some(why) if !device.is_ethernet() => Finding::ok(&check, format!("offers only TC: {why}")),
        Some(why) => Finding::ok(&check, format!("offers TC and XDP; `auto` takes TC: {why}")),
        None if let Some(why) = hook_selection::objection_to_starting_xdp(device) => {
            Finding::ok(&check, format!("offers TC and generic XDP; `auto` takes TC: {why}"))
        }
        None => Finding::ok(
            &check,
            "offers TC and generic XDP; `auto` takes native XDP if the driver has it",
        ),
    };

    let check = format!("{name} offloads");
    let relevant = [
        ("rx-gro", "GRO"),
        ("rx-lro", "LRO"),
        ("tx-generic-segmentation", "GSO"),
        ("tx-tcp-segmentation", "TSO"),
    ];
    let active = netlink.offloads(name).unwrap_or_default();
    let on = Vec::from_iter(
        relevant.iter().filter(|it| active.iter().any(|on| on == it.0)).map(|it| it.1),
    )
    .join(", ");
    let offloads =
        if device.virtual_kind.is_none() && hook_selection::strips_vlan_tags(device, netlink) {
            let detail = "it strips VLAN tags, so a policy that reads them gets TC, not XDP";
            Finding::warning(&check, detail, format!("ethtool -K {name} rxvlan off"))
        } else if on.is_empty() {
            Finding::ok(&check, "none that matter")
        } else {
            Finding::ok(&check, format!("{on}; TC charges an aggregate as its segments"))
        };
    [hook, offloads]
}

/// A card that receives on one CPU is as slow as that CPU.
fn spread(device @ Device { name, .. }: &Device, netlink: &Netlink) -> Option<Finding> {
    let (check, cpus) = (format!("{name} queues"), host::online_cpus().ok()?);
    let served_by = host::interrupts::cpus_of(device.index)?.len() as u32;
    let queues = netlink.receive_queues(device).unwrap_or(served_by);
    let detail = format!(
        "{}, with interrupts on {served_by} of {}",
        counted(queues.into(), "receive queue"),
        counted(cpus.into(), "CPU")
    );
    Some(if served_by < queues.min(cpus) {
        Finding::warning(
            &check,
            detail,
            "run irqbalance, or give each its own CPU in /proc/irq/N/smp_affinity_list",
        )
    } else if 2 * queues <= cpus {
        Finding::warning(
            &check,
            detail,
            format!("if the card has more: ethtool -L {name} combined {cpus}"),
        )
    } else {
        Finding::ok(&check, detail)
    })
}

/// For a port that has a bypass, or is one of the two of a bridge.
fn bypass(
    device: &Device,
    attachments: &[Attachment],
    topology: &Topology,
    netlink: &Netlink,
) -> Option<Finding> {
    let check = format!("{} bypass", device.name);
    let bypass_of =
        |port: &Device| attachments.iter().find(|it| it.index == port.index)?.bypass.as_ref();
    if let Some(bypass) = bypass_of(device) {
        let status = if bypass.active { Grade::Ok } else { Grade::Warning };
        return Some(Finding { status, ..Finding::ok(&check, bypass.to_string()) });
    }
    let crossing =
        Crossing::of(device, topology).ok().filter(|it| bypass_of(it.other).is_none())?;
    let checked = crossing.check(netlink, topology, &Ours::default());
    Some(Finding::ok(
        &check,
        match checked.and_then(|()| crossing.check_drivers(false)) {
            Ok(()) => format!(
                "`bypass` could forward to and from {}, if both drivers take XDP",
                crossing.other.name
            ),
            Err(why) => format!("with `bypass`, traffic would still take the bridge: {why:#}"),
        },
    ))
}

fn describe(findings: &[Finding]) -> String {
    let mut table = Table::new(["CHECK", "STATUS", "FINDING"]);
    for Finding { check, status, detail, cure } in findings {
        table.add(&[check, &shaper_policy::diff::plain(&json!(status)), detail]);
        cure.iter().for_each(|cure| table.add(&[&"", &"", &format!("cure: {cure}")]));
    }
    table.to_string()
}
