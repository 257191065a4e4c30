//! Gives a packet its rank: by proof, or else by its source and its signature.

use core::hint::black_box;

use crate::{
    abi::{
        compiled_policy::CompiledPolicy,
        defence::Rank,
        flows::Tag,
        key::{Field, Mask, scramble},
    },
    limiter::{challenge::ticket, seniority::SetPair},
    machine::Machine,
    stages::job::Job,
    steps::Lookup,
};

pub(super) const SOURCE: Mask = Mask { v4: !0 << 32, dst6: [0; 2], ..Mask::ADDRESSES };

pub fn by_proof(machine: &impl Machine, job: &mut Job) -> Lookup {
    let is_proven = if job.packet.is_opening_syn() {
        machine.challenging_until().filter(|until| job.now < until.get())?;
        let policy = machine.policy(job.generation);
        let ticket = ticket(&policy.header()?.secret, &job.packet.key);
        machine.connections_of(ticket, job.node_sets)?.spend(ticket, job.now)
    } else {
        job.tcp.is_our_challenge(job.now)
            || job.tcp.connection(machine)?.proves(&job.tcp.segment, job.now)
    };
    job.defence.rank = if is_proven { Rank::Proven as u32 } else { 0 };
    Some(())
}

/// It also notes the source's visit.
pub fn by_source(machine: &impl Machine, job: &mut Job) -> Lookup {
    let (policy, key) = (machine.policy(job.generation), &job.packet.key);
    let hash = job.defence.source;
    let ports = scramble(key.get(Field::SPORT) << 17 | key.get(Field::DPORT));
    let set = Tag(hash).set_among(job.stages(&policy)?.source_sets);
    let sources = SetPair([machine.sources(set)?, machine.sources(set ^ 1)?]);
    let rank = sources.visit(hash, ports, job.has(Job::FLOODED), job.now) as u32;
    (job.defence.rank, job.defence.seniority) = (rank, rank);
    Some(())
}

/// Makes it a suspect if it has a signature of the flood.
pub fn by_signature(machine: &impl Machine, job: &mut Job) -> Lookup {
    let group = Rank::group(job.defence.seniority);
    for signature in &machine.pool_state(job.defence.slot)?.flood.signatures {
        // Read afresh. Left to itself, the optimiser keeps a copy of the key on the stack.
        let job = black_box(&mut *job);
        if signature.matches(&job.packet, group, job.now) {
            job.defence.rank =
                if group == 0 { Rank::Suspect } else { Rank::ReturningSuspect } as u32;
            break;
        }
    }
    Some(())
}
