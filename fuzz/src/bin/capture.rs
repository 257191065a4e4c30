#![no_main]

use shaper_engine::simulate::capture;

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    if let Ok((_, file)) = capture::peek_start(file) {
        capture::read(file, |frame| assert!(frame.bytes.len() <= frame.envelope.len as usize)).ok();
    }
});
