//! The table of quotas gets its slots back, and no rule can take them all.

use shaper_lab::{net::Pair, shaper::Shaper, wait_until};

use super::{METRICS, metric, send_from};
use crate::started_with;

const KEYS: u32 = 200;

/// Rule `a` has had far more sources than the table takes, and all reports say so.
fn flooded<'a>(pair: &'a Pair, period: &str, more_rules: &str) -> Shaper<'a> {
    let shaper = started_with(
        &pair.receiver,
        &format!(
            "[daemon]\nmax_quota_keys = {KEYS}\nmetrics = '{METRICS}'
             [[rule]]\nname = 'a'\ndport = 1\nquota = '100B/{period}'\n{more_rules}"
        ),
    );
    assert!(!is_full(&shaper));
    wait_until("it is logged", || {
        send_from(pair, 0..5000, 1);
        shaper.log().contains("the table of quotas is full")
    });
    shaper
}

fn is_full(shaper: &Shaper) -> bool {
    shaper.json("status")["quotas"]["table_full"].as_bool().unwrap()
}

/// Each of so many new sources has a quota of one packet, and sends two.
#[track_caller]
fn assert_metered(pair: &Pair, shaper: &Shaper, (rule, port): (&str, u16), keys: u32) {
    let [passed, dropped] = shaper.verdicts(rule);
    (0..2).for_each(|_| send_from(pair, 10_000..10_000 + keys, port));
    let keys = u64::from(keys);
    let sent = passed + dropped + 2 * keys;
    assert_eq!(shaper.settled(rule, sent), [passed + keys, dropped + keys]);
}

#[test]
#[ignore = "needs root"]
fn a_flood_on_one_rule_is_reported_and_leaves_room_for_the_others() {
    let pair = Pair::create();
    let shaper = flooded(&pair, "7d", "[[rule]]\nname = 'b'\ndport = 2\nquota = '100B/7d'");
    assert!(is_full(&shaper) && shaper.ok("status").contains("raise max_quota_keys"));
    assert_eq!(metric(&shaper, "quota_table_full"), 1);
    assert_metered(&pair, &shaper, ("b", 2), KEYS / 2);
    shaper.ok("add later --dport 3 --quota 100B/7d");
    send_from(&pair, 5000..10_000, 1);
    assert_metered(&pair, &shaper, ("later", 3), KEYS / 3);
}

#[test]
#[ignore = "needs root"]
fn slots_come_back_after_a_period_a_reset_and_a_removal() {
    for (period, commands) in [
        ("2s", &["set a --quota 100B/7d"][..]),
        ("7d", &["quota reset a"]),
        ("7d", &["remove a", "add b --dport 1 --quota 100B/7d"]),
    ] {
        let pair = Pair::create();
        let shaper = flooded(&pair, period, "");
        commands.iter().for_each(|command| drop(shaper.ok(command)));
        wait_until("there is room", || shaper.log().contains("has room again"));
        wait_until("every key has gone", || shaper.json("quota show")["keys"] == 0);
        assert!(!is_full(&shaper));
        assert_eq!(metric(&shaper, "quota_table_full"), 0);
        let rule = shaper.json("status")["rules"][0]["name"].take();
        assert_metered(&pair, &shaper, (rule.as_str().unwrap(), 1), KEYS);
    }
}
