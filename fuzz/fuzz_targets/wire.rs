//! Packets on an open session's channels.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| keelgram_proto::fuzz::wire(bytes));
