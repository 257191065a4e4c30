//! Text for people: quantities in readable units, and names that cannot drive a terminal.

use std::fmt::{self, Write};

/// Shows control characters, and those that turn text around, as escapes.
pub struct Printable<'a>(pub &'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '\0'..='\x1f'
            | '\x7f'..='\u{9f}'
            | '\u{202a}'..='\u{202e}'
            | '\u{2066}'..='\u{2069}' => {
                write!(f, "{}", c.escape_default())
            }
            _ => f.write_char(c),
        })
    }
}

/// Three digits under a decimal prefix, such as `1.25 MB`.
pub fn scaled(mut value: f64, unit: &str) -> String {
    let mut prefixes = ["k", "M", "G", "T", "P", "E"].into_iter();
    let mut prefix = "";
    while value >= 999.5
        && let Some(next) = prefixes.next()
    {
        (value, prefix) = (value / 1000.0, next);
    }
    let decimals = match value {
        _ if prefix.is_empty() && value.fract() == 0.0 => 0,
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    format!("{value:.decimals$} {prefix}{unit}")
}

/// In full, in groups of three.
pub fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// Such as `1 rule` and `2 rules`.
pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(number), if number == 1 { "" } else { "s" })
}

/// To the second, in its two largest units.
pub fn duration(seconds: f64) -> String {
    match seconds.ceil() as u64 {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..3600 => format!("{} min {} s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{} d {} h", seconds / 86_400, seconds / 3600 % 24),
    }
}

/// A bar that is `share` full.
pub fn gauge(share: f64, width: usize) -> String {
    let filled = (share.clamp(0.0, 1.0) * width as f64).round() as usize;
    "█".repeat(filled) + &"░".repeat(width - filled)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_round_into_the_next_prefix() {
        let shown = [0.0, 814.0, 999.6, 6586.0, 99_960.0, 1.5e12].map(|bytes| scaled(bytes, "B"));
        assert_eq!(shown, ["0 B", "814 B", "1.00 kB", "6.59 kB", "100 kB", "1.50 TB"]);
        assert_eq!(grouped(1_002_030), "1,002,030");
    }

    #[test]
    fn names_cannot_drive_a_terminal() {
        assert_eq!(Printable("Zoë\x1b[2J\n\u{202e}").to_string(), r"Zoë\u{1b}[2J\n\u{202e}");
    }
}
