//! The byte that marks a RoCE packet: six bits of DSCP, then two of ECN.

/// Says that the sender reacts to congestion, as RoCE adapters do.
const ECN_CAPABLE: u8 = 0b10;

/// `106`, `0x6a` or `dscp 26`, which is how a switch's settings name the same class.
pub(super) fn parse(text: &str) -> Option<u8> {
    if let Some(rest) = text.strip_prefix("dscp") {
        let point: u8 = rest.trim_start_matches([' ', '=', ':']).parse().ok()?;
        return Some(point.checked_mul(4)? | ECN_CAPABLE);
    }
    text.strip_prefix("0x").map_or(text.parse(), |digits| u8::from_str_radix(digits, 16)).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_is_a_byte_or_a_code_point() {
        assert_eq!(["106", "0x6a", "dscp 26", "dscp26", "dscp=26"].map(parse), [Some(106); 5]);
        assert_eq!(["256", "-1", "0x100", "dscp 64", "dscp", "high"].map(parse), [None; 6]);
    }
}
