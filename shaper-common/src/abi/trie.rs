//! A step function from 128-bit points to numbers, as a trie whose nodes have any stride.
//!
//! A node divides the span in which its steps lie into equal cells, about one for each step. A cell
//! holds its value or, if a step falls inside it, a child. So most lookups take one load, however
//! many steps there are, and a run of bits that all steps share costs nothing.
//!
//! A long list of scattered addresses outgrows the cache, and most points lie between them. So its root
//! is a [filter](TrieNode::FILTER) with one bit for each cell. Below that, a [hash table](TrieNode::TABLE) answers for
//! most of its addresses with one load, where the trie would take two or three in a row.

use bytemuck::{Pod, Zeroable};

use super::key::{Address, scramble};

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
    /// Only for a root. Its first two words are a value and a child. A bit for each cell follows, which is
    /// clear if all of the cell has that value, and otherwise leads to that child.
    pub const FILTER: u32 = 1 << 31;
    /// Only for the child of a filter. `high` and `base` are a mask on a point. Its words are the index
    /// of its first [`TableLine`], how many there are, and the child for the points that they lack.
    pub const TABLE: u32 = 1 << 30;
    /// A cell from this on, short of all ones, stands for the child with the number above it.
    pub const FIRST_CHILD: u32 = 0xf000_0000;

    /// Where a cell of the node `number` lies among the trie's words.
    pub const fn word_of(number: u32, cell: u32) -> u32 {
        const WORD: usize = size_of::<u32>();
        number * (size_of::<Self>() / WORD) as u32
            + (core::mem::offset_of!(Self, cells) / WORD) as u32
            + cell
    }

    pub fn last_cell(&self) -> u32 {
        (self.shape & !Self::FILTER) >> Self::LAST_CELL_SHIFT
    }

    /// Where a filter has the bit of a cell: the word among the trie's, and the bit in that.
    pub const fn bit_of(cell: u32) -> (u32, u32) {
        (Self::word_of(0, 2 + cell / u32::BITS), 1 << (cell % u32::BITS))
    }

    /// For a table: the key of a point, and the index of the line that may have that.
    pub fn line_of(&self, [high, low]: Address) -> (Address, u32) {
        let (key, [first, count, _]) = ([high & self.high, low & self.base], self.cells);
        // It needs no secret, since a key that finds its line full is only slower.
        let hash = scramble(scramble(key[0]) ^ key[1]) >> 32;
        (key, first + ((hash * u64::from(count)) >> 32) as u32)
    }

    pub fn cell_of(&self, high: u64, low: u64) -> u32 {
        let (is_low, last) = (self.shape & Self::LOW != 0, self.last_cell());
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

/// One cache line.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct TableLine {
    pub keys: [Address; 3],
    pub values: [u32; 3],
    pub len: u32,
}

impl TableLine {
    pub fn get(&self, [high, low]: Address) -> Option<u32> {
        let place = self.keys.iter().position(|key| (key[0] ^ high) | (key[1] ^ low) == 0)?;
        (place < self.len as usize).then_some(self.values[place])
    }
}
