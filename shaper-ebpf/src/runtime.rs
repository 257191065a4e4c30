//! What every eBPF object has to have.

use core::ffi::c_void;

use aya_ebpf::helpers::generated::bpf_loop;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier rejects a program that can reach this loop.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}

/// Calls `step` with 0, 1, … until it gives `false`. The verifier walks it only once.
pub fn bounded_loop<F: FnMut(u32) -> bool>(times: u32, mut step: F) {
    extern "C" fn callback<F: FnMut(u32) -> bool>(index: u32, step: &mut F) -> i64 {
        const GO_ON: i64 = 0;
        const STOP: i64 = 1;
        if step(index) { GO_ON } else { STOP }
    }
    // SAFETY: the kernel calls `callback` with the pointer to `step`, and only during this call.
    unsafe { bpf_loop(times, callback::<F> as *mut c_void, (&raw mut step).cast(), 0) };
}
