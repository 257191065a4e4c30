//! Counts each packet of a defended pool, and leaves the daemon a sample of them.

use crate::{
    abi::{
        counters::Verdict,
        defence::{Class, HEADER_WORDS, Rank, SampleOrigin, SampleShape},
    },
    classify::Hook,
    machine::Machine,
    parse::Packet,
    stages::job::Job,
    steps::{Lookup, SlowSteps},
};

pub(super) fn count(machine: &impl SlowSteps, hook: impl Hook, job: &mut Job) {
    if machine.tally_defended(job) {
        hook.copy_headers(job);
        machine.keep_sample(job);
    }
}

/// Tells whether a sample is due.
pub fn tally(machine: &impl Machine, job: &mut Job) -> Lookup<bool> {
    job.defence.captured = 0;
    machine.defender(job.defence.slot)?.count(job.tally(), &job.packet)
}

pub fn keep(machine: &impl Machine, job: &mut Job) -> Lookup {
    let (sample, defence, packet) = (machine.next_sample()?, &job.defence, &job.packet);
    sample.key.set(&packet.key);
    sample.origin.set(SampleOrigin {
        slot: defence.slot,
        tally: job.tally() as u16,
        group: Rank::group(defence.seniority) as u8,
        is_observed: job.observes().into(),
    });
    sample.shape.set(SampleShape {
        frame_len: packet.frame_len(),
        ip_offset: packet.ip_offset,
        captured: defence.captured as u16,
    });
    for (word, value) in sample.headers.iter().zip(&defence.headers) {
        word.set(*value);
    }
    sample.taken_at.set(job.now);
    Some(())
}

impl Job {
    fn tally(&self) -> usize {
        let class = match self.is_proven() {
            true => Class::Proven,
            false if self.has(Self::FLOODED) => Class::Flood,
            false => Class::Peacetime,
        };
        class.tally(self.verdict != Verdict::Pass)
    }
}

impl Packet {
    /// How many of its bytes a sample gets: its headers, and nothing of what a user has written.
    pub fn sampled_len(&self) -> u32 {
        // Such as those of ICMP, ESP and GRE.
        const OTHER_HEADER: u32 = 8;
        let is_known = self.key.has_ports() || self.key.is_later_fragment();
        let len = self.headers + if is_known { 0 } else { OTHER_HEADER };
        len.min(self.frame_len()).min(8 * HEADER_WORDS as u32)
    }
}
