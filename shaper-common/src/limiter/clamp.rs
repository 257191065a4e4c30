//! Slows a TCP sender down with no queue and no loss, by lowering the window that its receiver offers.
//!
//! **Problem.** A window of rate × round trip gives that rate, but only as exactly as the round trip
//! is known. It varies, and a queue further on makes it grow with the window.
//!
//! **Approach.** The window's right edge moves with the clock instead, at the stream's *pace*: the
//! rate that the limits on its way have for it. A sender cannot pass the edge, so it keeps to the
//! pace at any round trip. Each data packet sets the [`pace`], and each acknowledgement moves the
//! [`edge`], which never moves back.
//!
//! What a sender does not use must not pile up. So the window starts small, at most doubles in a round
//! trip as slow start does, and stays near pace × round trip. Only that needs [`timing`].
//!
//! A near sender is too fast even with two segments in flight. Once it is far enough ahead, it gets
//! a window so small that it waits for a timer, and the bucket drains meanwhile.
//!
//! **Limits.** A small bucket would run dry during that wait. There acknowledgements are held back
//! instead, for which Linux resends one segment after a few milliseconds.

pub mod edge;
pub mod pace;
mod timing;
