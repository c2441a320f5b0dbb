//! What belongs to the whole process: its start and end, its signals and the library's heap.

pub mod allocator;
pub mod inherit;
pub mod lifecycle;
pub mod signals;
