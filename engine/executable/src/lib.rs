//! Reads programs: ELF files before they run, and Go's tables once they are in memory.
//!
//! Looking at a file allocates nothing, because the caller may be a `vfork` child.

mod file;
pub mod go;
mod image;
pub mod launcher;

pub use elf::abi;
pub use elf::segment::ProgramHeader;
pub use file::{Executable, is_privileged};
pub use image::Image;
