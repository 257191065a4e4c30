//! The chains of nftables, which `iptables-nft` and `ebtables-nft` use too.

use std::io;

use nix::libc::{EINVAL, EPROTONOSUPPORT, NF_ACCEPT, NFNL_SUBSYS_NFTABLES, NFT_MSG_GETCHAIN};
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

use super::socket::{Attributes, Plain, Socket};

const NFTA_CHAIN_TABLE: u16 = 1;
const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_CHAIN_HOOK: u16 = 4;
const NFTA_CHAIN_POLICY: u16 = 5;
const NFTA_CHAIN_USE: u16 = 6;
const NFTA_HOOK_HOOKNUM: u16 = 1;
const NFTA_HOOK_DEV: u16 = 3;
const NFTA_HOOK_DEVS: u16 = 4;
const NFTA_DEVICE_NAME: u16 = 1;
const NFTA_DEVICE_PREFIX: u16 = 2;

pub struct Chain {
    pub table: String,
    pub name: String,
    /// One of `NFPROTO_*`, and that family's number for the hook.
    pub family: i32,
    pub hook: i32,
    /// For a hook of devices: their names, or what those start with.
    devices: Vec<String>,
    prefixes: Vec<String>,
}

impl Chain {
    pub fn is_on(&self, device: &str) -> bool {
        self.devices.iter().any(|it| it == device)
            || self.prefixes.iter().any(|it| device.starts_with(it))
    }
}

/// The chains of this thread's namespace that sit on a hook, and have a rule or drop by default.
pub fn active_chains() -> io::Result<Vec<Chain>> {
    let query = Plain::new((NFNL_SUBSYS_NFTABLES << 8 | NFT_MSG_GETCHAIN) as u16, [0; 4]);
    match Socket::open(NETLINK_NETFILTER, &[]).and_then(|socket| socket.dump(query)) {
        // The kernel has no nftables.
        Err(error) if matches!(error.raw_os_error(), Some(EPROTONOSUPPORT | EINVAL)) => {
            Ok(Vec::new())
        }
        replies => Ok(replies?.iter().filter_map(|reply| active_chain(&reply.payload)).collect()),
    }
}

fn active_chain(payload: &[u8]) -> Option<Chain> {
    let ([family, ..], chain) =
        payload.split_first_chunk::<4>().map(|it| (*it.0, Attributes(it.1)))?;
    let number = |of: Attributes, kind| of.number(kind).map(|it| u32::from_be(it) as i32);
    let hook = chain.get(NFTA_CHAIN_HOOK)?;
    if number(chain, NFTA_CHAIN_USE)? == 0 && number(chain, NFTA_CHAIN_POLICY)? == NF_ACCEPT {
        return None;
    }
    let listed = hook.get(NFTA_HOOK_DEVS).unwrap_or_default();
    Some(Chain {
        table: chain.get(NFTA_CHAIN_TABLE)?.text(),
        name: chain.get(NFTA_CHAIN_NAME)?.text(),
        family: family.into(),
        hook: number(hook, NFTA_HOOK_HOOKNUM)?,
        devices: hook
            .all(NFTA_HOOK_DEV)
            .chain(listed.all(NFTA_DEVICE_NAME))
            .map(Attributes::text)
            .collect(),
        prefixes: listed.all(NFTA_DEVICE_PREFIX).map(Attributes::text).collect(),
    })
}
