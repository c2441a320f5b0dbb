//! The engine.

pub mod log;
pub mod settings;
