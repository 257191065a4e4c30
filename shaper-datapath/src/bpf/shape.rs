//! The kind and the sizes of a map.

use aya::maps::MapType;

/// What a map must be. aya would take any for the one that it expects.
#[derive(Clone, Copy)]
pub struct Shape {
    pub kind: MapType,
    pub key_size: usize,
    pub value_size: usize,
    pub entries: Option<u32>,
}

impl Shape {
    pub fn array<T>(len: u32) -> Self {
        Self {
            kind: MapType::Array,
            key_size: size_of::<u32>(),
            value_size: size_of::<T>(),
            entries: Some(len),
        }
    }

    pub fn of_maps(len: u32) -> Self {
        Self { kind: MapType::ArrayOfMaps, ..Self::array::<u32>(len) }
    }
}
