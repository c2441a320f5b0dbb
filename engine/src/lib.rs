//! Reliable, ordered datagrams over shared memory, verbs and TCP.

// These modules serve the preloaded library and the command. They are no public interface.
#[doc(hidden)]
pub mod background;
#[doc(hidden)]
pub mod envelope;
#[doc(hidden)]
pub mod link;
#[doc(hidden)]
pub mod log;
#[doc(hidden)]
pub mod settings;
#[doc(hidden)]
pub mod stats;
#[doc(hidden)]
pub mod sys;
