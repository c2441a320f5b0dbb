use std::fmt::Debug;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::control::{Bounce, Control};
use super::data::{Data, HEADER_BYTES, Segment};
use super::discovery::{Body, Message};
use super::greeting::Greeting;
use super::*;

/// Small numbers are common, so that tags, flags and address families often make sense.
fn plausible_bytes() -> impl Strategy<Value = Vec<u8>> {
    vec(prop_oneof![6 => 0..3u8, 3 => Just(4u8), 1 => 0..14u8, 1 => any::<u8>()], 0..120)
}

/// What decodes has no other encoding, and no shorter part of it decodes.
fn assert_canonical<T: Field + Debug>(bytes: &[u8]) {
    let mut rest = bytes;
    if let Some(value) = T::take(&mut rest) {
        let used = &bytes[..bytes.len() - rest.len()];
        assert_eq!(&*value.encode(), used, "{value:?}");
        assert!((0..used.len()).all(|length| T::decode(&used[..length]).is_none()), "{value:?}");
    }
}

proptest! {
    #![proptest_config(Config { cases: 5000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn every_decoder_accepts_only_what_its_encoder_writes(tag in 0..15u8, rest in plausible_bytes()) {
        let bytes = [&[tag][..], &rest].concat();
        assert_canonical::<Control>(&bytes);
        assert_canonical::<Data>(&bytes);
        assert_canonical::<Body>(&bytes);
        assert_canonical::<Greeting>(&bytes);
    }
}

#[test]
fn the_format_is_fixed() {
    let segment = Segment {
        wants_ack: true,
        tos: 2,
        ttl: 3,
        length: 4,
        flow: 5,
        sequence: 6,
        acknowledged: 7,
    };
    let header: [u8; HEADER_BYTES] =
        *b"\x01\x01\x02\x03\0\0\0\x04\0\0\0\0\0\0\0\x05\0\0\0\0\0\0\0\x06\0\0\0\0\0\0\0\x07";
    assert_eq!(*Data::Segment { segment }.encode(), header);
    let bounce = Control::Bounce { flow: 0x0102, packet: 3, cause: Bounce::Moved };
    assert_eq!(*bounce.encode(), *b"\x0a\0\0\0\0\0\0\x01\x02\0\0\0\0\0\0\0\x03\x02");
    let grant = Message { nonce: 8, body: Body::Grant { flow_token: 9, resume_token: 1 } };
    assert_eq!(
        *grant.encode(),
        *b"KEEL\x01\0\0\0\0\0\0\0\x08\x06\0\0\0\0\0\0\0\x09\0\0\0\0\0\0\0\x01"
    );
}

#[test]
fn an_address_has_one_spelling_and_names_one_host() {
    for text in ["::ffff:127.0.0.1", "0.0.0.0", "::", "224.0.0.1", "ff02::1"] {
        assert_eq!(IpAddr::decode(&text.parse::<IpAddr>().unwrap().encode()), None, "{text}");
    }
}
