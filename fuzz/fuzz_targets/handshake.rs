//! Greetings that open, accept and refuse channels.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| keelgram_proto::fuzz::handshake(bytes));
