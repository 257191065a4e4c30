use std::{collections::BTreeMap, fs};

use jiff::{SignedDuration, Timestamp};
use shaper_engine::history::Totals;
use tempfile::TempDir;

use super::*;

const NOON: Timestamp = Timestamp::constant(20_000 * 86_400 + 12 * 3600, 0);

fn store_in(folder: &TempDir) -> HistoryStore {
    HistoryStore::new(folder.path(), &folder.path().join("data"))
}

fn row(id: u64, count: u64) -> Row {
    Row { id, totals: Totals([count, count * 1000, 0, 0, 0, 0, count * 2, count * 3]) }
}

fn reading(maps: u64, rows: &[(u64, u64)]) -> Reading {
    let current = rows.iter().map(|(id, count)| row(*id, *count)).collect();
    Reading { maps, current, ..Reading::default() }
}

fn save(store: &HistoryStore, reading: &Reading, at: Timestamp) {
    let label = |id: &u64| (*id, Label { name: format!("n{id}"), has_subscriber_sides: true });
    store.save(reading, at, |ids| ids.iter().map(label).collect()).unwrap();
}

/// The count of one id in each period, by how many periods that starts after noon's.
fn series(
    store: &HistoryStore,
    resolution: Resolution,
    id: u64,
    live: (&Reading, Timestamp),
) -> Vec<(i64, u64)> {
    let (window, mut counts) = (Window { resolution, since: 0, until: i64::MAX }, BTreeMap::new());
    let take = |start: i64, rows: Vec<Row>| {
        for Row { totals, .. } in rows {
            assert_eq!(totals, row(id, totals.0[0]).totals);
            *counts
                .entry((start - resolution.start_of(NOON, &store.zone)) / resolution.seconds)
                .or_default() += totals.0[0];
        }
    };
    store.visit((window, Some(id)), live, take).unwrap();
    counts.into_iter().collect()
}

fn saved(store: &HistoryStore, resolution: Resolution, id: u64) -> Vec<(i64, u64)> {
    series(store, resolution, id, (&Reading::default(), NOON))
}

fn minutes(count: i64) -> Timestamp {
    NOON + SignedDuration::from_mins(count)
}

#[test]
fn each_gain_is_counted_once_in_its_step_and_its_day() {
    let folder = tempfile::tempdir().unwrap();
    // Each save is that of a new process. The last has new maps.
    for (maps, count, minute) in
        [(1, 10, 0), (1, 10, 1), (1, 15, 4), (1, 45, 5), (1, 50, 720), (2, 70, 725)]
    {
        save(&store_in(&folder), &reading(maps, &[(7, count)]), minutes(minute));
    }
    let store = store_in(&folder);
    assert_eq!(saved(&store, Resolution::STEPS, 7), [(0, 15), (1, 30), (144, 5), (145, 70)]);
    assert_eq!(saved(&store, Resolution::DAYS, 7), [(0, 45), (1, 75)]);
    let live = (&reading(2, &[(7, 71), (8, 9)]), minutes(726));
    assert_eq!(series(&store, Resolution::DAYS, 7, live), [(0, 45), (1, 76)]);
}

#[test]
fn cleared_counters_are_counted_once_however_often_they_are_offered() {
    let folder = tempfile::tempdir().unwrap();
    let store = store_in(&folder);
    save(&store, &reading(1, &[(7, 10)]), NOON);
    let cleared = vec![(1, row(7, 12)), (2, row(7, 100))];
    for count in [1000, 2000] {
        save(&store, &Reading { cleared: cleared.clone(), ..reading(1, &[(7, count)]) }, NOON);
    }
    assert_eq!(saved(&store, Resolution::STEPS, 7), [(0, 2112)]);
}

#[test]
fn inherited_counts_are_left_out_and_an_idle_host_gets_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let store = store_in(&folder);
    save(&store, &reading(1, &[]), NOON);
    assert!(!folder.path().join("data").exists());
    save(&store, &Reading { inherited: vec![row(7, 500)], ..reading(1, &[(7, 500)]) }, NOON);
    save(&store, &reading(1, &[(7, 503)]), NOON);
    assert_eq!(saved(&store, Resolution::STEPS, 7), [(0, 3)]);
}

#[test]
fn every_row_of_a_sheet_of_many_pages_is_found() {
    let folder = tempfile::tempdir().unwrap();
    let (store, rows) = (store_in(&folder), Vec::from_iter((1..1000).map(|it| (2 * it, it))));
    save(&store, &reading(1, &rows), NOON);
    for id in 0..2002 {
        let expected = Vec::from_iter(rows.iter().filter(|it| it.0 == id).map(|it| (0, it.1)));
        assert_eq!(saved(&store, Resolution::DAYS, id), expected);
    }
}

#[test]
fn old_periods_and_names_go_but_not_for_a_clock_that_jumps() {
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let store = store_in(&folder);
    let has_name = |id| !store.labels([id]).unwrap().is_empty();
    save(&store, &reading(1, &[(7, 1), (8, 1)]), NOON);
    for day in 1..=398 {
        assert!(has_name(8));
        save(&store, &reading(1, &[(7, day as u64 + 1)]), minutes(day * 1440));
    }
    let days = saved(&store, Resolution::DAYS, 7);
    assert_eq!((days.len(), days[0], has_name(7), has_name(8)), (398, (1, 1), true, false));
    assert!(
        (300..=300 + STEPS_DELETED_AT_ONCE).contains(&saved(&store, Resolution::STEPS, 7).len())
    );

    save(&store, &reading(1, &[(7, 400)]), minutes(10_000 * 1440));
    assert_eq!(saved(&store, Resolution::DAYS, 7)[0], (2, 1));
}

#[test]
fn a_new_file_has_only_what_the_damaged_one_lacks() {
    let taken_over = |count| Reading { are_taken_over: true, ..reading(1, &[(7, count)]) };
    // Version 0.1 keeps no copy of the marks, so its maps are counted from the first reading on.
    for (has_copy, expected) in [(true, 25), (false, 5)] {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("data/history.redb");
        save(&store_in(&folder), &reading(1, &[(7, 1000)]), NOON);
        fs::write(&file, "damaged").unwrap();
        if !has_copy {
            HistoryStore::remove_copy(folder.path()).unwrap();
        }
        for count in [1020, 1022] {
            store_in(&folder).save(&taken_over(count), NOON, |_| Vec::new()).unwrap_err();
        }
        fs::remove_file(file).unwrap();
        let store = store_in(&folder);
        assert_eq!(series(&store, Resolution::DAYS, 7, (&taken_over(1025), NOON)), [(0, expected)]);
        save(&store, &taken_over(1025), NOON);
        assert_eq!(saved(&store, Resolution::DAYS, 7), [(0, expected)]);
    }
}

#[test]
fn days_follow_the_zone_and_older_ones_say_where_they_were_cut() {
    let folder = tempfile::tempdir().unwrap();
    let mut store = store_in(&folder);
    save(&store, &reading(1, &[(7, 1)]), minutes(13 * 60));
    store.zone = TimeZone::get("America/New_York").unwrap();
    let cut = [Cut { last_day: 20_001 * 86_400, zone: "UTC".into() }];
    assert_eq!(store.cuts().unwrap(), cut);
    // Midnight is at 04:00 UTC there.
    for (count, hours) in [(3, 39), (7, 40)] {
        save(&store, &reading(1, &[(7, count)]), minutes(hours * 60));
    }
    assert_eq!(saved(&store, Resolution::DAYS, 7), [(1, 3), (2, 4)]);
    assert_eq!(store.cuts().unwrap(), cut);
}

#[test]
fn the_percentile_is_exact_while_steps_are_deleted_and_after_the_month() {
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let (store, mut random) = (store_in(&folder), fastrand::Rng::with_seed(1));
    let month = Window::month_around(NOON.as_second(), &store.zone);
    let at = |step: i64| Timestamp::from_second(month.until + (step - 600) * 300).unwrap();
    let (ids, mut counts, mut samples) = ([7, u64::MAX], [0; 2], [Vec::new(), Vec::new()]);
    for step in 0..1100 {
        for (index, count) in counts.iter_mut().enumerate() {
            let gain = if step % (1 + 9 * index as i64) == 0 { random.u64(1..1000) } else { 0 };
            *count += gain;
            samples[index].extend((step < 600).then_some(gain * 1000));
        }
        save(&store, &reading(1, &[(ids[0], counts[0]), (ids[1], counts[1])]), at(step));
        if [99, 499, 599, 899, 1099].contains(&step) {
            let expected = [0, 1].map(|index| {
                samples[index].sort_unstable();
                let rank = (samples[index].len() * 95).div_ceil(100);
                Row { id: ids[index], totals: [samples[index][rank - 1], 0] }
            });
            let of = |only| store.percentiles(month, only, at(step + 1)).unwrap().rows.unwrap();
            assert_eq!(
                (&of(None)[..], &of(Some(7))[..]),
                (&expected[..], &expected[..1]),
                "{step}"
            );
        }
    }
    assert!(saved(&store, Resolution::STEPS, 7).len() < 400);
}
