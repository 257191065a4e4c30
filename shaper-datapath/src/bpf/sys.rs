//! The few system calls that no library wraps.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
};

use aya::maps::{Array, IterableMap, Map, MapData};
pub use aya_obj::generated::{
    BPF_F_INNER_MAP as ANY_LENGTH, BPF_F_MMAPABLE as MAPPABLE, BPF_F_NO_PREALLOC as NO_PREALLOC,
};
use aya_obj::generated::{
    BPF_F_RDONLY_PROG, BPF_F_XDP_HAS_FRAGS, bpf_attach_type, bpf_attr, bpf_cmd, bpf_prog_type,
};
use bytemuck::Pod;
use nix::{errno::Errno, libc};

use super::shape::Shape;

/// The attributes of a command, all zeros.
pub fn attributes() -> bpf_attr {
    // SAFETY: it is a union of plain numbers.
    unsafe { std::mem::zeroed() }
}

pub fn number_of(descriptor: impl AsFd) -> u32 {
    descriptor.as_fd().as_raw_fd() as u32
}

/// # Safety
/// Each pointer among the attributes must be valid for `command`.
pub unsafe fn bpf(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<i32> {
    // SAFETY: the caller vouches for the attributes.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, attributes, size_of::<bpf_attr>()) };
    Ok(Errno::result(result)? as i32)
}

/// Puts a map into an array of maps, or empties that place. Unlike aya's methods, this can be
/// called from several threads at once.
pub fn set_inner_map(outer: &MapData, index: u32, inner: Option<&MapData>) -> io::Result<()> {
    let (mut it, mut command, inner) =
        (attributes(), bpf_cmd::BPF_MAP_DELETE_ELEM, inner.map(|map| number_of(map.fd())));
    it.__bindgen_anon_2.map_fd = number_of(outer.fd());
    it.__bindgen_anon_2.key = (&raw const index) as u64;
    if let Some(inner) = &inner {
        it.__bindgen_anon_2.__bindgen_anon_1.value = (&raw const *inner) as u64;
        command = bpf_cmd::BPF_MAP_UPDATE_ELEM;
    }
    // SAFETY: an array of maps has four-byte keys and values.
    unsafe { bpf(command, &mut it) }.map(drop)
}

/// Unlike aya's, this takes the size of a value at run time.
pub fn create_map(shape: Shape, flags: u32) -> anyhow::Result<MapData> {
    let mut it = attributes();
    it.__bindgen_anon_1.map_type = shape.kind as u32;
    it.__bindgen_anon_1.key_size = shape.key_size as u32;
    it.__bindgen_anon_1.value_size = shape.value_size as u32;
    it.__bindgen_anon_1.max_entries = shape.entries.unwrap_or(1);
    it.__bindgen_anon_1.map_flags = flags;
    // SAFETY: there is no pointer among these, and the result is a new descriptor.
    Ok(MapData::from_fd(unsafe { OwnedFd::from_raw_fd(bpf(bpf_cmd::BPF_MAP_CREATE, &mut it)?) })?)
}

/// A map of one value that the verifier takes for a constant.
pub fn constant(value: u64) -> anyhow::Result<Array<MapData, u64>> {
    let map = create_map(Shape::array::<u64>(1), BPF_F_RDONLY_PROG)?;
    let (mut array, mut it) = (Array::try_from(Map::Array(map))?, attributes());
    array.set(0, value, 0)?;
    it.__bindgen_anon_2.map_fd = number_of(array.map().fd());
    // SAFETY: the only attribute is the map.
    unsafe { bpf(bpf_cmd::BPF_MAP_FREEZE, &mut it) }?;
    Ok(array)
}

/// An XDP program of two instructions, `return XDP_PASS`.
pub fn load_idle_xdp() -> io::Result<OwnedFd> {
    const SET_RESULT: u8 = 0xb7;
    const EXIT: u8 = 0x95;
    const XDP_PASS: u32 = 2;
    let code = [(SET_RESULT, XDP_PASS), (EXIT, 0)]
        .map(|(operation, value)| [[operation, 0, 0, 0], value.to_ne_bytes()]);
    let mut it = attributes();
    it.__bindgen_anon_3.prog_type = bpf_prog_type::BPF_PROG_TYPE_XDP as u32;
    it.__bindgen_anon_3.expected_attach_type = bpf_attach_type::BPF_XDP as u32;
    it.__bindgen_anon_3.prog_flags = BPF_F_XDP_HAS_FRAGS;
    it.__bindgen_anon_3.prog_name = bytemuck::cast(*b"shaper_idle\0\0\0\0\0");
    it.__bindgen_anon_3.license = c"Dual MIT/GPL".as_ptr() as u64;
    it.__bindgen_anon_3.insns = code.as_ptr() as u64;
    it.__bindgen_anon_3.insn_cnt = code.len() as u32;
    // SAFETY: the code and the licence outlive the call, and the result is a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(bpf(bpf_cmd::BPF_PROG_LOAD, &mut it)?) })
}

/// Makes a section of globals stand for another map, in the programs that are loaded later. Their
/// instructions name a map by its descriptor, so the other map takes over that descriptor.
pub fn rebind(section: &mut MapData, map: &MapData) -> io::Result<()> {
    let [new, old] = [map, section].map(|map| map.fd().as_fd().as_raw_fd());
    // SAFETY: `section` owns the old descriptor, which stays open.
    Ok(Errno::result(unsafe { libc::dup3(new, old, libc::O_CLOEXEC) }).map(drop)?)
}

/// All of a hash map. aya would take two calls for each entry.
pub fn entries<K: Pod, V: Pod>(map: &MapData) -> anyhow::Result<Vec<(K, V)>> {
    const AT_ONCE: usize = 4096;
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
        let mut it = attributes();
        (it.batch.in_batch, it.batch.out_batch) = (cursor, cursor);
        (it.batch.keys, it.batch.values) = (keys.as_mut_ptr() as u64, values.as_mut_ptr() as u64);
        (it.batch.count, it.batch.map_fd) = (AT_ONCE as u32, number_of(map.fd()));
        // SAFETY: both arrays have room for `count` entries, and a hash map's cursor is a `u32`.
        let is_last = match unsafe { bpf(bpf_cmd::BPF_MAP_LOOKUP_BATCH, &mut it) } {
            Err(error) if error.kind() == io::ErrorKind::NotFound => true,
            result => result.map(|_| false)?,
        };
        // SAFETY: the kernel has written how many it has read.
        let count = unsafe { it.batch.count };
        entries.extend(keys.iter().copied().zip(values.iter().copied()).take(count as usize));
        if is_last {
            return Ok(entries);
        }
    }
}
