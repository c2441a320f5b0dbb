//! Rings that another user or container corrupts while they are in use.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| keelgram_net::ring::fuzz::rings(bytes));
