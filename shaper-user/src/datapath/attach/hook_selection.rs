//! Which hook an interface gets on its way in, and why.

use crate::{
    host::netlink::{Device, Netlink},
    policy::{Policy, syntax::values::Hook},
};

/// Why XDP would give other results than TC on a device, or be no faster. `None` if it is the best.
pub fn objection_to_xdp(device: &Device, policy: &Policy, netlink: &Netlink) -> Option<String> {
    if policy.delays_at(&device.name, false) {
        return Some("only TC can delay".into());
    }
    objection(device, policy.reads_vlans(), || strips_vlan_tags(device, netlink))
}

pub fn strips_vlan_tags(device: &Device, netlink: &Netlink) -> bool {
    // A device that will not say is taken to: TC is right either way.
    netlink.offloads(&device.name).map_or(true, |on| on.iter().any(|it| it == "rx-vlan-hw-parse"))
}

fn objection(
    device: &Device,
    reads_vlans: bool,
    strips_tags: impl FnOnce() -> bool,
) -> Option<String> {
    if let Some(kind) = &device.virtual_kind {
        Some(format!("it is a virtual device ({kind}), where XDP would cost its offloads"))
    } else if device.bare {
        Some("its frames have no Ethernet header".into())
    } else if (reads_vlans || device.carries_vlans) && strips_tags() {
        Some("it strips VLAN tags before XDP can see them".into())
    } else {
        None
    }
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
    use super::*;

    #[test]
    fn xdp_is_for_real_devices_that_hide_nothing_from_it() {
        let mut device = Device::default();
        assert_eq!(objection(&device, false, || true), None);
        assert_eq!(objection(&device, true, || false), None);
        assert!(objection(&device, true, || true).unwrap().contains("VLAN"));
        device.carries_vlans = true;
        assert!(objection(&device, false, || true).unwrap().contains("VLAN"));
        device.virtual_kind = Some("virtio".into());
        assert!(objection(&device, false, || false).unwrap().contains("virtio"));
    }
}
