#![no_main]

use std::{fmt, str::FromStr};

use shaper_policy::syntax::{
    quantity::{Capacity, Rate, Time},
    quota::Quota,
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
});
