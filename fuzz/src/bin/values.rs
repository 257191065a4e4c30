#![no_main]

use std::{fmt, str::FromStr};

use shaper_policy::{
    model::{settings::Listen, web::Origin},
    syntax::{
        adapt::Floor,
        headers::IcmpType,
        hours::{Days, Hours},
        mac,
        quantity::{Capacity, Rate, Time},
        quota::Quota,
    },
};

fn round_trip<T: FromStr<Err = String> + fmt::Display + fmt::Debug + PartialEq>(text: &str) {
    if let Ok(value) = text.parse::<T>() {
        assert_eq!(value.to_string().parse(), Ok(value));
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    round_trip::<Rate>(text);
    round_trip::<Capacity>(text);
    round_trip::<Time>(text);
    round_trip::<Quota>(text);
    round_trip::<Floor>(text);
    round_trip::<IcmpType>(text);
    round_trip::<Hours>(text);
    round_trip::<Days>(text);
    text.parse::<Listen>().ok();
    text.parse::<Origin>().ok();
    mac::spelled_out(text);
    mac::part_spelled_out(text);
});
