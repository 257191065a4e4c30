//! Reads one header after another, within bounds.

use core::hint::black_box;

use bytemuck::Pod as Plain;

use super::packet::{Envelope, Packet};

/// A frame, of which perhaps only the start can be read.
pub trait Bytes {
    /// The parser reads only headers at fixed offsets, and leaves a note on a packet with any other.
    /// That is most packets, on a few paths that the verifier can follow far.
    const AT_A_GLANCE: bool = false;

    fn at<T: Plain>(&self, offset: u32) -> Option<T>;
}

impl Bytes for [u8] {
    fn at<T: Plain>(&self, offset: u32) -> Option<T> {
        let bytes = self.get(offset as usize..)?.get(..size_of::<T>())?;
        Some(bytemuck::pod_read_unaligned(bytes))
    }
}

pub const fn len_of<T>() -> u32 {
    size_of::<T>() as u32
}

/// `packet.headers` is the offset of the next header. Methods give `None` for a header that is cut
/// short or wrong, and at a glance for one that needs a closer look.
pub struct Parser<'a, B: ?Sized> {
    pub frame: &'a B,
    pub envelope: &'a Envelope,
    pub packet: &'a mut Packet,
}

impl<B: Bytes + ?Sized> Parser<'_, B> {
    pub fn peek<T: Plain>(&mut self) -> Option<T> {
        // The verifier knows nothing of what is read back, so all paths to a header become one.
        if cfg!(target_arch = "bpf") && !B::AT_A_GLANCE {
            black_box(&mut *self.packet);
        }
        self.frame.at(self.packet.headers)
    }

    pub fn take<T: Plain>(&mut self) -> Option<T> {
        let header = self.peek()?;
        self.packet.headers += len_of::<T>();
        Some(header)
    }

    pub fn note(&mut self, notes: u8) -> Option<()> {
        self.packet.notes |= notes;
        Some(())
    }
}
