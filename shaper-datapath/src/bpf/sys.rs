//! The few system calls that no library wraps.

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use aya::maps::{Array, IterableMap, Map, MapData};
use bytemuck::Pod;
use nix::{errno::Errno, libc};

use super::shape::Shape;

pub const NO_PREALLOC: u32 = 1;
const READ_ONLY_TO_PROGRAMS: u32 = 1 << 7;
pub const MAPPABLE: u32 = 1 << 10;
pub const ANY_LENGTH: u32 = 1 << 12;

const BPF_MAP_CREATE: u32 = 0;
const BPF_MAP_UPDATE_ELEM: u32 = 2;
const BPF_MAP_DELETE_ELEM: u32 = 3;
const BPF_OBJ_GET: u32 = 7;
const BPF_MAP_FREEZE: u32 = 22;
const BPF_MAP_LOOKUP_BATCH: u32 = 24;
const BPF_LINK_DETACH: u32 = 34;

/// # Safety
/// `attributes` must be the start of `bpf_attr` for `command`, with valid pointers.
pub unsafe fn bpf<T>(command: u32, attributes: &mut T) -> io::Result<i32> {
    // SAFETY: the caller vouches for the attributes.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attributes, size_of::<T>()) };
    Ok(Errno::result(result)? as i32)
}

/// Takes a pinned link off its hook now. Removing the pin does so only some time later.
pub fn detach_pinned_link(pin: &Path) -> io::Result<()> {
    let pin = CString::new(pin.as_os_str().as_bytes())?;
    // SAFETY: the first attribute is the path, and the result is a new descriptor.
    let link = unsafe { OwnedFd::from_raw_fd(bpf(BPF_OBJ_GET, &mut (pin.as_ptr() as u64))?) };
    // SAFETY: the only attribute is the link.
    unsafe { bpf(BPF_LINK_DETACH, &mut link.as_raw_fd()) }.map(drop)
}

/// Unlike aya's, this can be called from several threads at once.
pub fn set_inner_map(outer: BorrowedFd, index: u32, inner: BorrowedFd) -> io::Result<()> {
    #[repr(C)]
    struct Update([u32; 2], u64, u64);
    let inner = inner.as_raw_fd();
    let (key, value) = ((&raw const index) as u64, (&raw const inner) as u64);
    // SAFETY: an array of maps has four-byte keys and values.
    unsafe { bpf(BPF_MAP_UPDATE_ELEM, &mut Update([outer.as_raw_fd() as u32, 0], key, value)) }
        .map(drop)
}

/// Unlike aya's, this takes the size of a value at run time.
pub fn create_map(shape: Shape, flags: u32) -> anyhow::Result<MapData> {
    let Shape { kind, key_size, value_size, entries } = shape;
    let mut attributes =
        [kind as u32, key_size as u32, value_size as u32, entries.unwrap_or(1), flags];
    // SAFETY: there is no pointer among these, and the result is a new descriptor.
    Ok(MapData::from_fd(unsafe { OwnedFd::from_raw_fd(bpf(BPF_MAP_CREATE, &mut attributes)?) })?)
}

/// A map of one value that the verifier takes for a constant.
pub fn constant(value: u32) -> anyhow::Result<Array<MapData, u32>> {
    let map = create_map(Shape::array::<u32>(1), READ_ONLY_TO_PROGRAMS)?;
    let mut array = Array::try_from(Map::Array(map))?;
    array.set(0, value, 0)?;
    // SAFETY: the only attribute is the map.
    unsafe { bpf(BPF_MAP_FREEZE, &mut array.map().fd().as_fd().as_raw_fd()) }?;
    Ok(array)
}

/// Makes a section of globals stand for another map, in the programs that are loaded later. Their
/// instructions name a map by its descriptor, so the other map takes over that descriptor.
pub fn rebind(section: &mut MapData, map: &MapData) -> io::Result<()> {
    let [new, old] = [map, section].map(|map| map.fd().as_fd().as_raw_fd());
    // SAFETY: `section` owns the old descriptor, which stays open.
    Ok(Errno::result(unsafe { libc::dup3(new, old, libc::O_CLOEXEC) }).map(drop)?)
}

pub fn remove_inner_map(outer: BorrowedFd, index: u32) -> io::Result<()> {
    #[repr(C)]
    struct Delete([u32; 2], u64);
    let mut attributes = Delete([outer.as_raw_fd() as u32, 0], (&raw const index) as u64);
    // SAFETY: an array of maps has four-byte keys.
    unsafe { bpf(BPF_MAP_DELETE_ELEM, &mut attributes) }.map(drop)
}

/// All of a hash map. aya would take two calls for each entry.
pub fn entries<K: Pod, V: Pod>(map: &MapData) -> anyhow::Result<Vec<(K, V)>> {
    const AT_ONCE: usize = 4096;
    #[repr(C)]
    struct Batch {
        from: u64,
        next: u64,
        keys: u64,
        values: u64,
        count: u32,
        map: u32,
    }
    let info = map.info()?;
    anyhow::ensure!(
        [info.key_size(), info.value_size()].map(|it| it as usize)
            == [size_of::<K>(), size_of::<V>()],
        "a map has entries of another size"
    );
    let (mut keys, mut values) = (vec![K::zeroed(); AT_ONCE], vec![V::zeroed(); AT_ONCE]);
    let (mut entries, mut bucket) = (Vec::new(), 0u32);
    loop {
        let cursor = (&raw mut bucket) as u64;
        let mut batch = Batch {
            from: cursor,
            next: cursor,
            keys: keys.as_mut_ptr() as u64,
            values: values.as_mut_ptr() as u64,
            count: AT_ONCE as u32,
            map: map.fd().as_fd().as_raw_fd() as u32,
        };
        // SAFETY: both arrays have room for `count` entries, and a hash map's cursor is a `u32`.
        let is_last = match unsafe { bpf(BPF_MAP_LOOKUP_BATCH, &mut batch) } {
            Err(error) if error.kind() == io::ErrorKind::NotFound => true,
            result => result.map(|_| false)?,
        };
        entries.extend(keys.iter().copied().zip(values.iter().copied()).take(batch.count as usize));
        if is_last {
            return Ok(entries);
        }
    }
}
