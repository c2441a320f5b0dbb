//! Discovery's questions, answers and proofs.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| keelgram_proto::fuzz::discovery(bytes));
