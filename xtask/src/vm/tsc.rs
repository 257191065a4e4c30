//! Tells a guest how fast its time stamp counter runs.
//!
//! Linux measures that as it boots. If the emulator is held up just then, the guest's clock runs at
//! the wrong speed from then on, and tests of rates fail. QEMU hands on the host's own counter.

/// The option for the guest's kernel.
#[cfg(target_arch = "x86_64")]
pub fn kernel_option() -> String {
    use std::time::{Duration, Instant};

    let read_both = || {
        let before = Instant::now();
        // SAFETY: every x86-64 CPU has this instruction.
        let ticks = unsafe { std::arch::x86_64::_rdtsc() };
        (before.elapsed(), before, ticks)
    };
    // The quickest of several readings was not interrupted.
    let read = || (0..100).map(|_| read_both()).min().expect("there are readings");
    let (_, start, first) = read();
    std::thread::sleep(Duration::from_millis(100));
    let (_, end, last) = read();
    format!("tsc_early_khz={:.0}", (last - first) as f64 / (end - start).as_secs_f64() / 1e3)
}

/// Here QEMU uses another counter, so the guest has to measure it.
#[cfg(not(target_arch = "x86_64"))]
pub fn kernel_option() -> String {
    String::new()
}
