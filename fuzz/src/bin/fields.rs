#![no_main]

//! Gives each line of the input to one key, in a policy that is otherwise right. Mutations of a
//! whole file seldom get as far as the readers of the values.

const POLICY: &str = "[[interface]]\nname = 'a'
[[rule]]\nname = 'r'\nper = 'all'\nrate = '9mbit'\n?tcp_flags\n?icmp_type\n?length\n?ttl\n?adapt_floor\n?adapt_ping
[[pool]]\nname = 'p'\ndefend = true\n?rate\n?challenge_rate
[[plan]]\nname = 'home'\nrate = '9mbit'\n?burst_download\n?burst_for\n?burst_amount
[[schedule]]\nplan = 'home'\nrate = '20mbit'\n?days\n?hours
[suspension]\n?allow
[[subscribers]]\nfile = 'rows'\nplan = 'home'";

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut values = text.split('\n');
    let lines = POLICY.lines().filter_map(|line| match line.strip_prefix('?') {
        Some(key) => {
            let value = values.next().filter(|it| !it.is_empty())?;
            Some(format!("{key} = {}\n", toml::Value::from(value)))
        }
        None => Some(format!("{line}\n")),
    });
    let policy = String::from_iter(lines);
    let cells = String::from_iter(values);
    let rows =
        format!("name,addresses,plan,suspended,MAC,burst_upload,burst_for\nann,10.0.0.1,{cells}");
    shaper_fuzz::check(&policy, &rows);
});
