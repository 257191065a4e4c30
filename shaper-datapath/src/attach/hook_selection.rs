//! Which hook an interface gets on its way in, and why.

use shaper_common::abi::side::Direction;
use shaper_policy::{Policy, syntax::values::Hook};

use super::coverage::{Coverage, Limited};
use crate::host::{
    driver,
    netlink::{Device, Framing, Netlink},
};

/// Why the programs cannot find the IP header in a device's frames. `None` if they can.
pub fn objection_to_any(device: &Device, needs_ingress: bool) -> Option<String> {
    let cure = "limit the device beneath it instead";
    match &device.framing {
        Framing::Other(what) => {
            Some(format!("it is {what}, whose frames start with neither Ethernet nor IP; {cure}"))
        }
        Framing::Ipsec if needs_ingress => Some(format!(
            "it is an IPsec interface, whose incoming frames keep another device's link header; \
             limit only its egress, or {cure}"
        )),
        Framing::Ethernet | Framing::Ip | Framing::Ipsec => None,
    }
}

/// Why XDP would give other results than TC on a device, or be no faster. `None` if it is the best.
pub(super) fn objection_to_xdp(
    limited @ Limited { device, .. }: Limited,
    coverage: &Coverage,
    netlink: &Netlink,
) -> Option<String> {
    if !limited.needs_ingress() {
        return Some("only egress is limited".into());
    }
    if limited.delays(Direction::Ingress) {
        return Some("only TC can delay".into());
    }
    if let Some(rule) = limited.rule_that_needs_tc() {
        return Some(format!("only TC knows the cgroup or the mark that rule `{rule}` asks for"));
    }
    if let Some(Device { name, .. }) = coverage.above(device).next() {
        return Some(format!("its packets also cross {name}, and only TC can charge them once"));
    }
    let tags_matter = coverage.policy.reads_vlans()
        || has_automatic_bans(coverage.policy)
        || coverage.topology.directly_above(device).any(|upper| upper.is_a("vlan"));
    objection_of_device(device, || tags_matter && strips_vlan_tags(device, netlink))
}

/// Such a ban holds in the offender's VLAN, which must not depend on the hook.
fn has_automatic_bans(policy: &Policy) -> bool {
    policy.rules.iter().any(|rule| rule.fields.ban_after.is_some())
        || policy.fleet.as_ref().is_some_and(|fleet| fleet.share_bans)
}

/// The part of the objection to XDP that lies in the device itself.
pub fn objection_of_device(device: &Device, hides_tags: impl FnOnce() -> bool) -> Option<String> {
    if let Some(kind) = &device.virtual_kind {
        Some(format!("it is a virtual device ({kind}), where XDP would cost its offloads"))
    } else if !device.is_ethernet() {
        Some("its frames have no Ethernet header".into())
    } else {
        hides_tags().then(|| "it strips VLAN tags before XDP can see them".into())
    }
}

/// Why `auto` does not turn native XDP on, though it would use it if it were on already.
pub fn objection_to_starting_xdp(device: &Device) -> Option<&'static str> {
    if !device.is_up {
        Some("XDP could get in the way of setting up a card that is found down")
    } else {
        forgets_xdp(device).then_some("its driver loses an XDP program whenever the card is reset")
    }
}

/// The kernel still lists the program then, but no packet meets it.
pub(super) fn forgets_xdp(device: &Device) -> bool {
    driver::name(device.index).is_ok_and(|name| name == "vmxnet3")
}

pub fn strips_vlan_tags(device: &Device, netlink: &Netlink) -> bool {
    // A device that will not say is taken to: TC is right either way.
    netlink.offloads(&device.name).map_or(true, |on| on.iter().any(|it| it == "rx-vlan-hw-parse"))
}

pub fn name(hook: Hook) -> &'static str {
    match hook {
        Hook::Xdp => "native XDP",
        Hook::XdpGeneric => "generic XDP",
        Hook::Tc | Hook::Auto => "TC",
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use shaper_policy::{
        Interface, Source,
        model::fleet::Fleet,
        syntax::{files::Missing, values::Glob},
    };

    use super::*;
    use crate::host::topology::Topology;

    /// For the first device, under a policy that lists `names`.
    fn objection(first: Device, others: &[Device], names: &[&str]) -> Option<String> {
        let entry = |name: &&str| Interface::named(Glob((*name).into()));
        let policy = Policy { interfaces: names.iter().map(entry).collect(), ..Policy::default() };
        let topology = Topology::new([&[first], others].concat());
        let coverage = Coverage::new(&policy, &topology);
        objection_to_xdp(coverage.limited().next().unwrap(), &coverage, &Netlink::open().unwrap())
    }

    fn device(index: u32, name: &str, kind: Option<&str>) -> Device {
        Device { index, name: name.into(), virtual_kind: kind.map(Into::into), ..Device::default() }
    }

    #[test]
    fn xdp_is_for_real_devices_that_hide_nothing_from_it() {
        let real = device(1, "no-such-nic", None);
        assert_eq!(objection(real.clone(), &[], &["no-*"]), None);
        let vlan = Device { parent: Some(1), ..device(2, "v", Some("vlan")) };
        assert!(objection(real.clone(), &[vlan], &["no-*"]).unwrap().contains("VLAN"));
        assert_eq!(objection_of_device(&real, || false), None);
        let virtio = device(1, "eth0", Some("virtio"));
        assert!(objection(virtio, &[], &["eth0"]).unwrap().contains("virtio"));
    }

    #[test]
    fn automatic_bans_need_the_vlan_tags() {
        let objection = |keys: &str, share_bans| {
            let text = format!(
                "[[interface]]\nname = 'no-*'\n[[rule]]\nname = 'a'\naction = 'drop'\ndport = 23\n{keys}"
            );
            let source =
                Source { path: "test".into(), text: Arc::new(text.into()), files: <_>::default() };
            let (mut policy, _) = source.check(Missing::Refuse).unwrap();
            policy.fleet = Some(Fleet { share_bans, ..Fleet::default() });
            let topology = Topology::new(vec![device(1, "no-such-nic", None)]);
            let coverage = Coverage::new(&policy, &topology);
            objection_to_xdp(
                coverage.limited().next().unwrap(),
                &coverage,
                &Netlink::open().unwrap(),
            )
        };
        assert_eq!(objection("", false), None);
        assert!(objection("ban_after = '3/10s'", false).unwrap().contains("VLAN"));
        assert!(objection("", true).unwrap().contains("VLAN"));
    }

    #[test]
    fn a_device_beneath_a_limited_one_gets_tc() {
        let port = Device { master: Some(2), ..device(1, "eth0", None) };
        let above = [
            device(2, "bond0", Some("bond")),
            Device { parent: Some(2), ..device(3, "mac0", Some("macvlan")) },
        ];
        assert_eq!(objection(port.clone(), &above, &["eth0"]), None);
        assert!(objection(port, &above, &["eth0", "mac0"]).unwrap().contains("cross mac0"));
    }
}
