//! A sample of dropped and malformed packets, for `shaper -v run`.

use aya_ebpf::{btf_maps::Array, macros::btf_map};
use aya_log_ebpf::debug;
use shaper_common::{
    abi::{key::Field, time::TICKS_PER_SECOND},
    features::Features,
    machine::Machine,
    parse::Packet,
};

use crate::kernel::KERNEL;

const REPORTS_PER_SECOND: u64 = 10;

#[btf_map]
static QUIET_UNTIL: Array<u64, 1> = Array::new();

/// Global for the same reason as the slow steps, and so it must return something.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn log_packet(packet: *const Packet, interface: u32, passes: bool) -> u32 {
    // SAFETY: the verifier has proved that it is null or points to a packet.
    let Some(packet) = (unsafe { packet.as_ref() }) else { return 0 };
    let malformed = packet.notes & Packet::MALFORMED != 0;
    if !KERNEL.features().has(Features::DIAGNOSTICS) || (passes && !malformed) || !is_due() {
        return 0;
    }
    let [protocol, sport, dport] =
        [Field::PROTO, Field::SPORT, Field::DPORT].map(|field| packet.key.get(field));
    debug!(
        &(),
        "{} {} of {} bytes on interface {}: protocol {}, ports {} > {}",
        // Words of one length are one path for the verifier.
        if passes { "passing" } else { "dropped" },
        if malformed { "a broken packet" } else { "a proper packet" },
        packet.bytes,
        interface,
        protocol as u8,
        sport as u16,
        dport as u16,
    );
    1
}

fn is_due() -> bool {
    let Some(quiet_until) = QUIET_UNTIL.get_ptr_mut(0) else { return false };
    let now = KERNEL.now();
    // SAFETY: the pointer is a map value. A race costs at worst one more report for each CPU.
    unsafe {
        let due = quiet_until.read_volatile() <= now;
        if due {
            quiet_until.write_volatile(now + TICKS_PER_SECOND / REPORTS_PER_SECOND);
        }
        due
    }
}
