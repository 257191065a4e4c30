//! A step function from 128-bit points to numbers, as a trie whose nodes have any stride.
//!
//! A node divides the span in which its steps lie into equal cells, about one for each step. A cell
//! holds its value or, if a step falls inside it, a child. So most lookups take one load, however
//! many steps there are, and a run of bits that all steps share costs nothing.

use bytemuck::{Pod, Zeroable};

/// No trie is deeper, since a node of five steps or more has six times the span of any child.
pub const MAX_TRIE_DEPTH: u32 = 64;

/// A node with more than three cells goes on in the records that follow it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct TrieNode {
    /// Under [`Self::LOW`]: the high half of all its steps.
    pub high: u64,
    /// Where cell 1 starts. Cell 0 has all that lies below, and the last cell all that lies above.
    pub base: u64,
    /// From the top: the number of its last cell, the flags below, and the log of a cell's width.
    pub shape: u32,
    pub cells: [u32; 3],
}

impl TrieNode {
    /// It goes by the low half of a point, and not by the high one.
    pub const LOW: u32 = 1 << 6;
    /// It has no child, so its cells can hold any value.
    pub const LEAF: u32 = 1 << 7;
    pub const LAST_CELL_SHIFT: u32 = 8;
    /// A cell from this on, short of all ones, stands for the child with the number above it.
    pub const FIRST_CHILD: u32 = 0xf000_0000;

    /// Where a cell of the node `number` lies among the trie's words.
    pub const fn word_of(number: u32, cell: u32) -> u32 {
        const WORD: usize = size_of::<u32>();
        number * (size_of::<Self>() / WORD) as u32
            + (core::mem::offset_of!(Self, cells) / WORD) as u32
            + cell
    }

    pub fn cell_of(&self, high: u64, low: u64) -> u32 {
        let (is_low, last) = (self.shape & Self::LOW != 0, self.shape >> Self::LAST_CELL_SHIFT);
        if is_low && high != self.high {
            return if high < self.high { 0 } else { last };
        }
        match if is_low { low } else { high }.checked_sub(self.base) {
            Some(offset) => (offset.wrapping_shr(self.shape).min((last - 1).into()) + 1) as u32,
            None => 0,
        }
    }

    pub fn looks_like_a_child(cell: u32) -> bool {
        (Self::FIRST_CHILD..u32::MAX).contains(&cell)
    }
}
