//! Keeps a ban from cutting the host off from its own networks, as a list of bogons would.

use std::net::IpAddr;

use anyhow::{Context, Result};
use nix::ifaddrs::getifaddrs;
use shaper_policy::syntax::{
    problems::{Problems, first_few},
    values::Net,
};

/// Refuses the prefixes that cover an address of the host. A single neighbour can still be banned.
pub fn refuse_own_networks(nets: &[Net]) -> Result<()> {
    let all = getifaddrs().context("cannot read the host's addresses")?;
    let own = all.filter_map(|it| {
        let address = it.address?;
        let v4 = address.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
        Some((v4.or_else(|| Some(address.as_sockaddr_in6()?.ip().into()))?, it.interface_name))
    });
    Ok(refuse_covering(nets, own.collect())?)
}

/// `own` has each address with the name of its device.
fn refuse_covering(nets: &[Net], mut own: Vec<(IpAddr, String)>) -> Result<(), Problems> {
    const MOST_NAMED: usize = 5;
    own.retain(|(address, _)| !address.is_loopback());
    own.sort();
    // A prefix of length 0 has a refusal of its own, which no flag lifts.
    let covering = nets.iter().filter(|net| net.0.prefix_len() > 0).filter_map(|net| {
        let (address, device) = own.get(own.partition_point(|it| it.0 < net.0.network()))?;
        net.0.contains(address).then_some((net, address, device))
    });
    let name = |(net, address, device)| format!("{net} covers {address} on {device}");
    let Some(names) = first_few(covering, MOST_NAMED, name) else { return Ok(()) };
    Err(Problems::of(format!(
        "this would ban the host's own networks, so nothing is banned: {names}; leave those out, or add --force"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_prefix_that_covers_an_address_of_the_host_is_refused() {
        let refusal = |nets: &str| {
            let own = ["fe80::1", "192.168.1.5", "127.0.0.1", "::1", "10.1.2.3"];
            let own = own.map(|address| (address.parse().unwrap(), "eth0".into()));
            let nets = Vec::from_iter(nets.split(' ').map(|net| net.parse().unwrap()));
            refuse_covering(&nets, own.into()).err().map(|it| it.to_string())
        };
        assert_eq!(
            refusal("192.168.1.6 192.168.2.0/24 127.0.0.0/8 ::/8 224.0.0.0/3 ff00::/8"),
            None
        );
        let said = refusal("8.8.8.8 10.0.0.0/8 192.168.1.5 fe80::/10").unwrap();
        let names = "10.0.0.0/8 covers 10.1.2.3 on eth0, 192.168.1.5 covers 192.168.1.5 on eth0, fe80::/10 covers";
        assert!(said.contains(names) && said.contains("--force"), "{said}");
    }
}
