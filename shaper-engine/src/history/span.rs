//! Reads `--since`, `--until` and `--month`. A time moves to the same boundary as an end as it does as a
//! start, so consecutive spans never overlap.

use jiff::{Span, Timestamp, civil, tz::TimeZone};
use shaper_policy::{
    model::settings::Settings,
    refuse,
    syntax::{problems::Problems, quantity::Time},
};

use super::periods::{Resolution, Window, step_of};

/// A time, and whether it was written as one on the calendar and not as some time ago.
#[derive(Clone, Copy)]
struct Asked {
    time: Timestamp,
    is_fixed: bool,
}

/// The finest periods that are kept for a span. It defaults to the last day.
pub fn window(
    [since, until]: [Option<&str>; 2],
    settings: &Settings,
    now: Timestamp,
) -> Result<Window, Problems> {
    let zone = &settings.zone();
    let since = read_time(since.unwrap_or("24h"), settings, now)?;
    let until = until.map(|text| read_time(text, settings, now)).transpose()?;
    if since.time > now {
        refuse!("the start, {:.0}, is in the future", since.time);
    }
    if let Some(until) = until.filter(|it| it.time <= since.time) {
        refuse!(
            "the end, {:.0}, is not after the start, {:.0}: give an earlier --since",
            until.time,
            since.time
        );
    }
    let is_recent = |it: Asked| step_of(it.time) >= Resolution::STEPS.horizon(now, zone);
    let resolution = if is_recent(since) { Resolution::STEPS } else { Resolution::DAYS };
    let boundary = |it: Asked| {
        // Midnight in a neighbouring zone stands for the nearest midnight here.
        let half = if it.is_fixed && !is_recent(it) { resolution.seconds / 2 } else { 0 };
        resolution
            .start_of(it.time.saturating_add(Span::new().seconds(half)).unwrap_or(it.time), zone)
    };
    // The period that is running counts, also in its first instant.
    let through_now = resolution.start_of(now, zone) + resolution.seconds;
    let until = match until {
        Some(until) if until.time < now || (until.is_fixed && until.time == now) => boundary(until),
        until => until.map_or(through_now, boundary).max(through_now),
    };
    let since = boundary(since);
    Ok(Window { resolution, since, until: until.max(since) })
}

/// One such as `2026-11`.
pub fn month(text: &str, zone: &TimeZone, now: Timestamp) -> Result<Window, Problems> {
    let Ok(first) = format!("{}-01", text.trim()).parse::<civil::Date>() else {
        refuse!("`{text}` is no month: write one like 2026-11");
    };
    if first > zone.to_datetime(now).date() {
        refuse!("the month {text} is in the future");
    }
    Ok(Window::month_of(first))
}

/// A time ago, a day, or a time of day.
fn read_time(text: &str, settings: &Settings, now: Timestamp) -> Result<Asked, Problems> {
    let ago = || {
        let length = text.parse::<Time>().ok().and_then(|it| Span::try_from(it.0).ok());
        let length = length.or_else(|| text.parse().ok()).filter(|it| !it.is_negative())?;
        Some(now.to_zoned(settings.zone()).checked_sub(length).ok()?.timestamp())
    };
    let on_the_calendar = || {
        let is_by_host = settings.timezone.is_none() && text.contains(['T', 't', ' ']);
        let zone = if is_by_host { TimeZone::system() } else { settings.zone() };
        zone.to_timestamp(text.parse::<civil::DateTime>().ok()?).ok()
    };
    // In `5m`, the m may be meant as minutes or as months.
    let is_vague = text.strip_suffix(['m', 'M']).is_some_and(|it| it.trim().parse::<f64>().is_ok());
    let fixed = text.parse().ok().or_else(on_the_calendar);
    let time = fixed.or((text == "now").then_some(now)).or_else(ago).filter(|_| !is_vague);
    time.map(|time| Asked { time, is_fixed: fixed.is_some() }).ok_or_else(|| {
        Problems::of(format!(
            "`{text}` is no time: write one like 90min, 1h, 30d, 13months, 2027-03-01 or 2027-03-01T18:00"
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: &str = "2027-03-31T12:03:20Z";

    fn in_zone(zone: &str) -> Settings {
        Settings { timezone: zone.parse().ok(), ..Settings::default() }
    }

    fn times(window: Window, settings: &Settings) -> [Timestamp; 2] {
        [window.since, window.until].map(|it| window.resolution.time_of(it, &settings.zone()))
    }

    fn span(zone: &str, since: &str, until: Option<&str>) -> String {
        let settings = in_zone(zone);
        match window([Some(since), until], &settings, NOW.parse().unwrap()) {
            Ok(it) => times(it, &settings).map(|it| it.strftime("%F %R").to_string()).join(", "),
            Err(problems) => problems.to_string(),
        }
    }

    #[test]
    fn a_span_has_the_finest_periods_that_are_kept() {
        for (zone, since, until, expected) in [
            ("", "1h", None, "2027-03-31 11:00, 2027-03-31 12:05"),
            ("", "1d", Some("90min"), "2027-03-30 12:00, 2027-03-31 10:30"),
            ("", "2027-03-31T13:00+02:00", Some("now"), "2027-03-31 11:00, 2027-03-31 12:05"),
            ("", "26h", None, "2027-03-30 00:00, 2027-04-01 00:00"),
            ("", "13months", None, "2026-02-28 00:00, 2027-04-01 00:00"),
            ("", "390d", Some("2027-01-01"), "2026-03-06 00:00, 2027-01-01 00:00"),
            (
                "",
                "2027-02-01T00:00+01:00",
                Some("2027-03-01T00:00+01:00"),
                "2027-02-01 00:00, 2027-03-01 00:00",
            ),
            (
                "Europe/Berlin",
                "2027-03-01",
                Some("2027-04-01"),
                "2027-02-28 23:00, 2027-03-31 22:00",
            ),
        ] {
            assert_eq!(span(zone, since, until), expected);
        }
    }

    #[test]
    fn consecutive_spans_never_overlap() {
        let (mut random, now) = (fastrand::Rng::with_seed(1), NOW.parse::<Timestamp>().unwrap());
        for zone in ["", "America/Santiago", "Asia/Kathmandu", "Europe/Berlin"] {
            for _ in 0..2000 {
                let mut ago = [0; 3].map(|_| random.i64(1..400_000));
                ago.sort_unstable();
                let [last, middle, first] = ago.map(|seconds| match random.bool() {
                    true => format!("{seconds}s"),
                    false => (now - Span::new().seconds(seconds)).to_string(),
                });
                let (settings, spans) = (in_zone(zone), [[&first, &middle], [&middle, &last]]);
                let [[start, end], [next, _]] = spans.map(|it| {
                    times(window(it.map(|it| Some(&**it)), &settings, now).unwrap(), &settings)
                });
                assert!(end <= next || start == end, "{zone}: {spans:?}");
            }
        }
    }

    #[test]
    fn a_month_is_that_of_the_zone() {
        let settings = in_zone("America/New_York");
        let of = |text| month(text, &settings.zone(), NOW.parse().unwrap());
        let november = times(of("2026-11").unwrap(), &settings).map(|it| it.to_string());
        assert_eq!(november, ["2026-11-01T04:00:00Z", "2026-12-01T05:00:00Z"]);
        assert!(["2026-13", "11", "2026-11-01", "2027-04"].map(of).iter().all(Result::is_err));
    }

    #[test]
    fn a_span_that_cannot_be_meant_is_refused() {
        for (since, until, words) in [
            ("5", None, "is no time"),
            ("5m", None, "is no time"),
            ("-1h", None, "is no time"),
            ("2027-02-30", None, "is no time"),
            ("2028-01-01", None, "in the future"),
            ("1h", Some("2h"), "not after the start"),
        ] {
            assert!(span("", since, until).contains(words), "{}", span("", since, until));
        }
    }
}
