//! Reads a map's value as the record that it is.

use core::arch::asm;

/// # Safety
/// `T` must consist of atomic words only.
#[expect(clippy::pointers_in_nomem_asm_block, reason = "nothing is read through it")]
pub unsafe fn shared<T, const WORDS: usize>(
    value: Option<*mut [u64; WORDS]>,
) -> Option<&'static T> {
    const { assert!(size_of::<T>() == WORDS * 8) };
    let mut words = value?;
    // SAFETY: the sizes agree, and a map value outlives the program's run. The assembly does nothing. It
    // keeps LLVM from adding a field's offset ahead of the check for null, which Linux 6.1 refuses.
    unsafe {
        asm!("{0} = {0}", inout(reg) words, options(nomem, nostack, preserves_flags));
        core::hint::assert_unchecked(!words.is_null());
        Some(&*words.cast())
    }
}
