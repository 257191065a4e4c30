#![no_main]

use jiff::Timestamp;
use shaper_engine::history::span;
use shaper_policy::model::settings::Settings;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (settings, now) = (Settings::default(), Timestamp::constant(1_800_000_000, 0));
    let (since, until) = text.split_once('\n').map_or((text, None), |it| (it.0, Some(it.1)));
    let windows = [
        span::window([Some(since), until], &settings, now),
        span::month(text, &settings.zone(), now),
    ];
    assert!(windows.iter().flatten().all(|it| it.since <= it.until));
});
