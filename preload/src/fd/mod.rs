//! What the program's descriptors stand for.

pub mod files;
pub mod plain;
pub mod select_limit;
pub mod table;
