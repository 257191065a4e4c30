//! Remembers in which time zone each day was cut. A day goes by its date, so another zone moves no row.

use anyhow::Result;
use jiff::tz::TimeZone;
use redb::{ReadTransaction, ReadableTable, TableDefinition, WriteTransaction};
use shaper_engine::history::periods::Cut;

use super::{DAYS, if_made, sheet::Sheets};

/// By the last day that was cut in it. A file with no such table has days of UTC.
const ZONES: TableDefinition<i64, &str> = TableDefinition::new("zones");
const PRESENT: i64 = i64::MAX;
const UTC: &str = "UTC";

/// Call it before adding to a day.
pub fn note(transaction: &WriteTransaction, zone: &TimeZone) -> Result<()> {
    let mut zones = transaction.open_table(ZONES)?;
    if let Some(Cut { last_day, zone }) =
        latest(Some(&zones), &transaction.open_table(DAYS)?, zone)?
        && zones.get(last_day)?.is_none()
    {
        zones.insert(last_day, &*zone)?;
    }
    zones.insert(PRESENT, name_of(zone))?;
    Ok(())
}

/// Oldest first.
pub fn cuts(transaction: &ReadTransaction, zone: &TimeZone) -> Result<Vec<Cut>> {
    let (zones, mut cuts) = (if_made(transaction.open_table(ZONES))?, Vec::new());
    for record in
        zones.iter().map(|it| it.range(..PRESENT)).next().transpose()?.into_iter().flatten()
    {
        let (day, name) = record?;
        cuts.push(Cut { last_day: day.value(), zone: name.value().into() });
    }
    cuts.extend(latest(zones.as_ref(), &transaction.open_table(DAYS)?, zone)?);
    Ok(cuts)
}

/// The cut that the next save is to note, if the last one had another zone.
fn latest(
    zones: Option<&impl ReadableTable<i64, &'static str>>,
    days: &impl Sheets,
    zone: &TimeZone,
) -> Result<Option<Cut>> {
    let stored = zones.map(|it| it.get(PRESENT)).transpose()?.flatten();
    let stored = stored.as_ref().map_or(UTC, |it| it.value());
    let last_day = days.last()?.map(|(key, _)| key.value().0).filter(|_| stored != name_of(zone));
    Ok(last_day.map(|last_day| Cut { last_day, zone: stored.into() }))
}

fn name_of(zone: &TimeZone) -> &str {
    zone.iana_name().filter(|it| *it != "Etc/UTC").unwrap_or(UTC)
}
