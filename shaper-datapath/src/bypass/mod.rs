//! Lets frames [bypass](shaper_common::bypass) a bridge for as long as nothing speaks against that.
//!
//! The wiring attaches the programs, which pass every frame to the bridge until its port has a lease.
//! So a bypass goes on and off with no change to a card.

mod losses;
pub mod obstacles;

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use shaper_common::{
    abi::{side::Direction, time::TICKS_PER_SECOND, word::Word},
    bypass::{BypassTable, MAX_LOCAL_ADDRESSES, MAX_PORTS, Port, mac},
};
use shaper_engine::{memory::region::Region, report::attachment::Attachment};

use self::{losses::Losses, obstacles::Crossing};
use crate::{attach::wiring::Wiring, bpf::programs::Programs};

/// Long enough for a restart of the daemon.
const LEASE: u64 = 10 * TICKS_PER_SECOND;

pub struct Bypasses {
    pub table: Region<BypassTable>,
    losses: Losses,
}

/// What the table is to hold.
#[derive(Default)]
struct Contents {
    /// Each route, and its flags.
    ports: Vec<(u64, u64)>,
    local: BTreeSet<u64>,
}

impl Bypasses {
    pub fn new(programs: &mut Programs) -> Result<Self> {
        let table = Region::of_map(programs.share_map("BYPASS")?.fd(), 1)?;
        Ok(Self { table, losses: Losses::default() })
    }

    /// Looks at each bridge, renews or ends its lease, and notes the outcome in its attachment. Gives
    /// the number of lost frames that the caller has to count.
    pub fn supervise(
        &mut self,
        programs: &mut Programs,
        wiring: &Wiring,
        attachments: &mut [Attachment],
    ) -> Result<u64> {
        let (mut contents, mut ports) = (Contents::default(), Vec::new());
        for Attachment { index, bypass, error, .. } in attachments.iter_mut() {
            let Some(bypass) = bypass.as_mut().filter(|it| it.is_attached()) else { continue };
            let limited = wiring.topology().get(*index).context("its port has gone");
            let added = limited.and_then(|limited| {
                ensure!(error.is_none(), "{} is not limited as the policy says", limited.name);
                let crossing = Crossing::of(limited, wiring.topology())?;
                contents.add(crossing, wiring).map(|()| ports.extend(crossing.ports()))
            });
            bypass.why = added.err().map(|why| format!("{why:#}"));
            bypass.active = bypass.why.is_none();
        }
        let lost = self.losses.watch(&ports, (programs, &self.table[0]), wiring.netlink());
        for bypass in attachments.iter_mut().filter_map(|it| it.bypass.as_mut()) {
            bypass.uncounted = self.losses.failure().filter(|_| bypass.active).map(Into::into);
        }
        contents.write(&self.table[0], programs.now()? + LEASE);
        Ok(lost)
    }
}

impl Contents {
    fn add(
        &mut self,
        crossing @ Crossing { bridge, limited, other }: Crossing,
        wiring: &Wiring,
    ) -> Result<()> {
        let netlink = wiring.netlink();
        crossing.check(netlink, wiring.topology(), &wiring.ours_on(limited.index)?)?;
        crossing.check_drivers(true)?;
        let mut local = self.local.clone();
        local.extend(
            netlink
                .local_addresses(&[bridge.index, limited.index, other.index])?
                .into_iter()
                .map(mac),
        );
        ensure!(
            local.len() <= MAX_LOCAL_ADDRESSES,
            "this host has more than {MAX_LOCAL_ADDRESSES} MAC addresses on its bridges"
        );
        ensure!(self.ports.len() < MAX_PORTS, "only {} bridges can have one", MAX_PORTS / 2);
        self.local = local;
        for (direction, from, to) in
            [(Direction::Ingress, limited, other), (Direction::Egress, other, limited)]
        {
            let flags = (Port::EGRESS * u64::from(direction == Direction::Egress))
                | (Port::LIMITS * u64::from(wiring.limits_at_tc(limited.index, direction)))
                | (Port::VIRTUAL * u64::from(from.virtual_kind.is_some()));
            self.ports.push((Port::route(from.index, to.index), flags));
        }
        Ok(())
    }

    fn write(&self, table: &BypassTable, until: u64) {
        let padded = |values: Vec<u64>| values.into_iter().chain(std::iter::repeat(0));
        let routes = table
            .ports
            .iter()
            .map(|it| &it.route)
            .zip(padded(self.ports.iter().map(|it| it.0).collect()));
        let words: Vec<(&Word, u64)> = routes
            .chain(table.local.iter().zip(padded(self.local.iter().copied().collect())))
            .collect();
        // No frame may go by a table that is half written.
        if words.iter().any(|(word, value)| word.get() != *value) {
            table.ports.iter().for_each(|port| port.lease.set(0));
            words.iter().for_each(|(word, value)| word.set(*value));
        }
        for (port, (_, flags)) in table.ports.iter().zip(&self.ports) {
            port.lease.set(until & !Port::FLAGS | flags);
        }
    }
}
