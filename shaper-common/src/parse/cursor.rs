//! Reads one header after another, within bounds.

use core::hint::black_box;

use bytemuck::Pod as Plain;

use super::packet::{Envelope, Packet};

/// A frame, of which perhaps only the start can be read.
pub trait Bytes {
    /// The parser reads only headers at fixed offsets, and leaves a note on a packet with any other.
    /// That is most packets, on a few paths that the verifier can follow far.
    const AT_A_GLANCE: bool = false;

    /// How many headers of one kind are read in a row. No frame has room for as many as this.
    const DEPTH: u32 = 1 << 16;

    fn at<T: Plain>(&self, offset: u32) -> Option<T>;

    /// Calls `step` until it gives `false`, at most [`Self::DEPTH`] times.
    fn repeat(mut step: impl FnMut() -> bool) {
        (0..Self::DEPTH).all(|_| step());
    }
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
pub struct Parser<'a, B: ?Sized, E = &'a Envelope> {
    pub frame: &'a B,
    pub envelope: E,
    pub packet: &'a mut Packet,
}

impl<B: Bytes + ?Sized, E> Parser<'_, B, E> {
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

    /// Skips a chain of headers. `skip` takes one, and tells whether another follows. It gets no
    /// envelope, for which the stack has no room.
    pub fn skip_chain(
        &mut self,
        mut skip: impl FnMut(&mut Parser<B, ()>) -> Option<bool>,
    ) -> Option<()> {
        let mut parser = Parser { frame: self.frame, envelope: (), packet: &mut *self.packet };
        let mut has_ended = false;
        let outcome = &mut has_ended;
        B::repeat(move || {
            let has_more = skip(&mut parser);
            *outcome = has_more == Some(false);
            has_more == Some(true)
        });
        has_ended.then_some(())
    }

    pub fn note(&mut self, notes: u8) -> Option<()> {
        self.packet.notes |= notes;
        Some(())
    }
}
