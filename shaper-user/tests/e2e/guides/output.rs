//! Holds the output that a guide shows against the real one.

/// They change with the figure before them.
const UNITS: &str = "B kB MB GB TB bit/s kbit/s Mbit/s Gbit/s pps kpps ms s min h";

/// The first line of `shown` that `real` lacks. A table has to have all its columns. A guide may
/// leave out lines, and its figures are those of one run.
pub fn missing_line<'a>(shown: &'a str, real: &str) -> Option<&'a str> {
    shown.lines().find(|shown| !real.lines().any(|real| is_within(shown, real)))
}

fn is_within(shown: &str, real: &str) -> bool {
    let is_heading = words(shown).next().is_some() && !shown.contains(char::is_lowercase);
    if is_heading {
        return words(shown).eq(words(real));
    }
    let mut real = words(real);
    words(shown).all(|word| real.any(|it| it == word))
}

/// Names and addresses count, and figures, units and bars do not.
fn words(line: &str) -> impl Iterator<Item = &str> {
    line.split_whitespace().map(|word| word.trim_end_matches([',', ';', ':'])).filter(|word| {
        let is_address = word.parse::<std::net::IpAddr>().is_ok();
        let is_name = word.starts_with(|it: char| !it.is_ascii_digit())
            && word.contains(char::is_alphabetic)
            && !UNITS.split(' ').any(|unit| unit == *word);
        is_address || is_name
    })
}

#[test]
fn figures_may_differ_and_words_may_not() {
    let real = "RULE  PASSED  DROPPED\ndns  192.0.2.1  980 kB  12%";
    assert_eq!(missing_line("RULE PASSED DROPPED\n\ndns 192.0.2.1 1.2 MB …", real), None);
    for shown in ["RULE DROPPED", "RULE DROPPED PASSED", "dns 192.0.2.9"] {
        assert_eq!(missing_line(shown, real), Some(shown));
    }
}
