#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| shaper_fuzz::check(text, ""));
