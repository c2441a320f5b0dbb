//! Packets on an open session's channels.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| keelgram_engine::session::fuzz::wire(bytes));
