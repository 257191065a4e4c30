#![no_main]

libfuzzer_sys::fuzz_target!(|rows: &str| {
    shaper_fuzz::check("[[interface]]\nname = 'a'\n[[subscribers]]\nfile = 'rows'", rows);
});
