//! An inbox that a sender corrupts while it is in use.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| keelgram_shm::fuzz::shared_memory(bytes));
