#![no_main]

libfuzzer_sys::fuzz_target!(|list: &str| {
    shaper_fuzz::check(
        "[[interface]]\nname = 'a'\n[[rule]]\nname = 'a'\nsrc_file = 'rows'\naction = 'drop'",
        list,
    );
});
