//! Counts the frames that redirects lose. That happens after the program has returned.
//!
//! A card tells only two tracepoints. A veth has a counter, so a shaper that has only veths attaches
//! nothing outside its namespace.

use std::collections::BTreeMap;

use anyhow::Result;
use shaper_common::bypass::BypassTable;

use crate::{
    bpf::programs::Programs,
    host,
    host::{
        btf,
        netlink::{Device, Netlink},
    },
};

#[derive(Default)]
pub struct Losses {
    /// While tracepoints are needed: why they could not be attached, if so.
    tracing: Option<Option<String>>,
    /// The last reading of each veth.
    unsent: BTreeMap<u32, u64>,
}

impl Losses {
    /// Watches just these ports from now on. Gives what veths have lost since the last call.
    pub fn watch(
        &mut self,
        ports: &[&Device],
        (programs, table): (&mut Programs, &BypassTable),
        netlink: &Netlink,
    ) -> u64 {
        let has_card = ports.iter().any(|port| !port.is_a("veth"));
        if has_card != self.tracing.is_some() {
            let started = if has_card {
                start_tracing(programs, table)
            } else {
                programs.trace_losses(false)
            };
            self.tracing = has_card.then(|| started.err().map(|error| format!("{error:#}")));
        }
        let veths = ports.iter().filter(|_| !has_card);
        let readings =
            veths.filter_map(|it| Some((it.index, netlink.unsent_frames(it.index).ok()?)));
        let before = std::mem::replace(&mut self.unsent, readings.collect());
        before.iter().filter_map(|(index, then)| self.unsent.get(index)?.checked_sub(*then)).sum()
    }

    pub fn failure(&self) -> Option<&str> {
        self.tracing.as_ref()?.as_deref()
    }
}

fn start_tracing(programs: &mut Programs, table: &BypassTable) -> Result<()> {
    table.namespace.set(host::namespace_cookie()?);
    table
        .offsets
        .iter()
        .zip(btf::device_offsets()?)
        .for_each(|(word, offset)| word.set(offset.into()));
    programs.trace_losses(true)
}
