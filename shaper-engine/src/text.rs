//! Text for people: quantities in readable units, and names that cannot drive a terminal.

use std::{
    borrow::Cow,
    fmt::{self, Write},
    io,
};

use serde::Serialize;
use serde_json::Value as Json;

/// Control characters, and those that turn text around or break its lines.
fn drives_a_terminal(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Shows the characters that could drive a terminal as escapes.
pub struct Printable<'a>(pub &'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.chars().try_for_each(|c| {
            if drives_a_terminal(c) { write!(f, "{}", c.escape_default()) } else { f.write_char(c) }
        })
    }
}

/// The same JSON, with escapes for the characters that JSON lets through and that could drive a terminal.
pub fn escape_json(json: &str) -> Cow<'_, str> {
    let needs_escape = |c: char| c >= '\x7f' && drives_a_terminal(c);
    if json.bytes().all(|byte| byte < 0x7f) {
        return json.into();
    }
    let mut escaped = String::new();
    for c in json.chars() {
        if needs_escape(c) {
            escaped += &format!("\\u{:04x}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped.into()
}

/// Writes JSON with the escapes of [`escape_json`].
pub fn write_json(out: impl io::Write, value: &impl Serialize) -> io::Result<()> {
    struct Escaping;

    impl serde_json::ser::Formatter for Escaping {
        fn write_string_fragment<W>(&mut self, out: &mut W, text: &str) -> io::Result<()>
        where
            W: ?Sized + io::Write,
        {
            out.write_all(escape_json(text).as_bytes())
        }
    }

    Ok(value.serialize(&mut serde_json::Serializer::with_formatter(out, Escaping))?)
}

/// Writes an object of tables, and of arrays of tables, as TOML. The `toml` crate has no way to ask
/// for escapes, and a JSON string is a TOML string too.
pub fn toml_of(sections: &Json) -> String {
    fn entries(object: &Json) -> impl Iterator<Item = (&String, &Json)> {
        object.as_object().into_iter().flatten()
    }
    fn pairs(table: &Json) -> Vec<String> {
        entries(table).map(|(key, value)| format!("{key} = {}", inline(value))).collect()
    }
    fn inline(value: &Json) -> String {
        match value {
            Json::Array(items) => {
                format!("[{}]", Vec::from_iter(items.iter().map(inline)).join(", "))
            }
            Json::Object(_) => format!("{{ {} }}", pairs(value).join(", ")),
            scalar => escape_json(&scalar.to_string()).into(),
        }
    }
    let section = |heading, table| [vec![heading], pairs(table)].concat().join("\n") + "\n";
    let sections = entries(sections).flat_map(|(name, value)| match value {
        Json::Array(tables) => tables.iter().map(|it| section(format!("[[{name}]]"), it)).collect(),
        table => vec![section(format!("[{name}]"), table)],
    });
    Vec::from_iter(sections).join("\n")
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

pub fn milliseconds(ms: f64) -> String {
    format!("{ms:.*} ms", usize::from(ms < 9.95))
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
    fn escaped_toml_and_json_read_back_the_same() {
        let name = "'\"\\\n\x7f\u{9b}\u{202e}é😀";
        let policy =
            serde_json::json!({"daemon": {"a": 1}, "rule": [{"name": name, "b": [1, name]}, {}]});
        let mut json = Vec::new();
        write_json(&mut json, &policy).unwrap();
        let (json, toml) = (String::from_utf8(json).unwrap(), toml_of(&policy));
        assert!(![&json, &toml].iter().any(|it| it.contains(['\x7f', '\u{9b}', '\u{202e}'])));
        assert_eq!(serde_json::from_str::<Json>(&json).unwrap(), policy);
        assert_eq!(toml::from_str::<Json>(&toml).unwrap(), policy);
    }

    #[test]
    fn names_cannot_drive_a_terminal() {
        assert_eq!(Printable("Zoë\x1b[2J\n\u{202e}").to_string(), r"Zoë\u{1b}[2J\n\u{202e}");
    }
}
