//! Messages of the group protocol, to a sender and its members in mid-feed.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| keelgram_proto::group::simulator::fuzz(bytes));
