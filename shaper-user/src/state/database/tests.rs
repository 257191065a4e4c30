use std::path::Path;

use super::*;

const NUMBERS: TableDefinition<u32, u64> = TableDefinition::new("numbers");
const LAST: u64 = 3;

fn database(path: &Path) -> Database {
    Database::new(path.into(), 1, |transaction| Ok(transaction.open_table(NUMBERS).map(drop)?))
}

fn put(transaction: &WriteTransaction, number: u64) -> Result<()> {
    Ok(transaction.open_table(NUMBERS)?.insert(0, number).map(drop)?)
}

fn number(database: &Database) -> Result<u64> {
    database.read(|it| Ok(it.open_table(NUMBERS)?.get(0)?.context("it is missing")?.value()))
}

/// Flips bits all over the header, and at the start of each page that is in use.
fn assert_never_misread(bytes: &[u8], mode: u32) {
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let path = folder.path().join("copy");
    let read = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
        number(&database(&path))
    };
    assert_eq!(read(bytes).unwrap(), LAST);
    let flags = [1, 2, 4, 8, 0xff].map(|bits| (9, bits));
    let pages = (4096..bytes.len()).step_by(4096).filter(|page| bytes[*page] != 0);
    let places = (0..320).step_by(7).chain(pages.flat_map(|page| [page, page + 9]));
    for (place, bits) in places.map(|place| (place, 1)).chain(flags) {
        let mut damaged = bytes.to_vec();
        damaged[place] ^= bits;
        match read(&damaged) {
            Ok(number) => assert_eq!(number, LAST, "byte {place} ^ {bits}"),
            Err(error) => {
                assert!(error.to_string().contains("is damaged"), "byte {place}: {error:#}");
                assert!(fs::read(&path).unwrap() == damaged, "byte {place}: the file has changed");
            }
        }
    }
    assert!(read(&bytes[..bytes.len() / 2 + 1]).is_err() && read(&[]).is_err());
}

#[test]
fn damage_never_brings_older_data_back() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    let database = database(&path);
    (1..=LAST).for_each(|number| database.write(|it| put(it, number)).unwrap());
    let as_if_killed = fs::read(&path).unwrap();
    assert_never_misread(&as_if_killed, OWNER_ONLY);
    drop(database);
    assert_never_misread(&fs::read(&path).unwrap(), OWNER_ONLY);
}

#[test]
fn nor_in_a_file_of_the_first_release() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    // It made each commit once, in one phase, and never closed the file.
    let database = redb::Database::create(&path).unwrap();
    for number in 1..=LAST {
        let transaction = database.begin_write().unwrap();
        transaction.open_table(FORMAT).unwrap().insert("version", 1).unwrap();
        put(&transaction, number).unwrap();
        transaction.commit().unwrap();
    }
    assert_never_misread(&fs::read(&path).unwrap(), 0o644);
}

#[test]
fn a_vanished_file_comes_back_whole_with_no_use() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("data/file");
    let first = database(&path);
    first.write(|it| put(it, 7)).unwrap();
    fs::remove_dir_all(folder.path().join("data")).unwrap();
    shaper_lab::wait_until("it is back", || path.exists());
    assert_eq!(number(&first).unwrap(), 7);
    first.write(|it| put(it, 8)).unwrap();
    drop(first);
    assert_eq!(number(&database(&path)).unwrap(), 8);
}

#[test]
fn a_file_that_is_damaged_while_in_use_can_be_moved_away() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    let database = database(&path);
    database.write(|it| put(it, 7)).unwrap();
    database.write(|_| bail!("a failure closes it")).unwrap_err();
    fs::write(&path, "damaged").unwrap();
    assert!(number(&database).unwrap_err().is::<Damaged>());
    fs::remove_file(&path).unwrap();
    database.write(|it| put(it, 8)).unwrap();
    assert_eq!(number(&database).unwrap(), 8);
}
