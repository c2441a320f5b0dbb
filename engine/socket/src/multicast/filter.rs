//! The socket filter with which a member discards the kernel's copies of the feeds that it gets routed.
//!
//! It belongs to the kernel socket, and so is the one list of tokens that all holders share. Each
//! token has a block of instructions, from which it can be read back:
//!
//! ```text
//! load token; load token; load field, skip the block unless equal; ...; discard
//! ```

use std::net::{IpAddr, SocketAddr};

use keelgram_proto::group::Channel;
use keelgram_sys::sockaddr;
use keelgram_sys::socket_filter::Instruction;
use libc::{BPF_ABS, BPF_H, BPF_IMM, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};

const LOAD_NUMBER: u32 = BPF_LD | BPF_IMM;
const LOAD_WORD: u32 = BPF_LD | BPF_W | BPF_ABS;
const LOAD_HALF: u32 = BPF_LD | BPF_H | BPF_ABS;
const COMPARE: u32 = BPF_JMP | BPF_JEQ;
/// A filter of a UDP socket starts at the UDP header.
const SOURCE_PORT: i32 = 0;
const PROTOCOL: i32 = libc::SKF_AD_OFF + libc::SKF_AD_PROTOCOL;
const INTERFACE: i32 = libc::SKF_AD_OFF + libc::SKF_AD_IFINDEX;
/// The source, and then the destination.
const V4_ADDRESSES: i32 = libc::SKF_NET_OFF + 12;
const V6_ADDRESSES: i32 = libc::SKF_NET_OFF + 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Subscription {
    pub token: u64,
    pub channel: Channel,
}

/// Empty for no subscriptions.
pub(super) fn encode(subscriptions: &[Subscription]) -> Vec<Instruction> {
    let accept = subscriptions.first().map(|_| instruction(BPF_RET, u32::MAX));
    subscriptions.iter().flat_map(block).chain(accept).collect()
}

/// `None` for a filter of the program's own. `port` is the socket's.
pub(super) fn decode(program: &[Instruction], port: u16) -> Option<Vec<Subscription>> {
    let blocks = program.split_inclusive(|it| u32::from(it.code) == BPF_RET);
    let subscriptions: Vec<_> = blocks.filter_map(|block| read_block(block, port)).collect();
    (encode(&subscriptions) == program).then_some(subscriptions)
}

fn instruction(code: u32, operand: u32) -> Instruction {
    Instruction { code: code as u16, operand, ..Instruction::default() }
}

fn block(&Subscription { token, channel }: &Subscription) -> Vec<Instruction> {
    let (protocol, start) = match channel.group {
        SocketAddr::V4(_) => (libc::ETH_P_IP, V4_ADDRESSES),
        SocketAddr::V6(_) => (libc::ETH_P_IPV6, V6_ADDRESSES),
    };
    let mut tests = vec![
        (LOAD_HALF, SOURCE_PORT, channel.source.port().into()),
        (LOAD_WORD, INTERFACE, channel.interface),
        (LOAD_WORD, PROTOCOL, protocol as u32),
    ];
    let words = [channel.source, channel.group].into_iter().flat_map(|end| {
        let (_, octets, length) = sockaddr::native(end.ip());
        let words: [[u8; 4]; 4] = zerocopy::transmute!(octets);
        words.into_iter().take(length / 4).map(u32::from_be_bytes)
    });
    tests.extend(words.zip(0..).map(|(word, index)| (LOAD_WORD, start + 4 * index, word)));

    let mut block = [token >> 32, token].map(|half| instruction(LOAD_NUMBER, half as u32)).to_vec();
    for (index, &(load, offset, value)) in tests.iter().enumerate() {
        let skip_if_false = (2 * (tests.len() - index) - 1) as u8;
        block.push(instruction(load, offset as u32));
        block.push(Instruction { skip_if_false, ..instruction(COMPARE, value) });
    }
    block.push(instruction(BPF_RET, 0));
    block
}

fn read_block(block: &[Instruction], port: u16) -> Option<Subscription> {
    let [high, low, tests @ ..] = block else { return None };
    let values: Vec<_> = tests.iter().skip(1).step_by(2).map(|it| it.operand).collect();
    let [source_port, interface, _, ref words @ ..] = values[..] else { return None };
    let bytes: Vec<_> = words.iter().flat_map(|word| word.to_be_bytes()).collect();
    let (source, group) = bytes.split_at(bytes.len() / 2);
    let address = |bytes: &[u8], port| {
        let four = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
        let ip = four.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()?;
        Some(sockaddr::scoped(ip, port, interface))
    };
    let (source, group) = (address(source, source_port as u16)?, address(group, port)?);
    let token = u64::from(high.operand) << 32 | u64::from(low.operand);
    Some(Subscription { token, channel: Channel { source, group, interface } })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_gives_back_its_tokens_and_no_other_passes_for_one() {
        let ends = [("10.0.0.1:9", "239.1.2.3:7"), ("[fe80::1%3]:9", "[ff02::5%3]:7")];
        let subscriptions = ends.map(|(source, group)| {
            let (source, group) = (source.parse().unwrap(), group.parse().unwrap());
            Subscription { token: u64::MAX / 3, channel: Channel { source, group, interface: 3 } }
        });
        let program = encode(&subscriptions);
        assert_eq!(decode(&program, 7), Some(subscriptions.to_vec()));
        assert_eq!(decode(&[], 7), Some(Vec::new()));
        assert_eq!(decode(&program[1..], 7), None);
        assert_eq!(decode(&[instruction(BPF_RET, u32::MAX)], 7), None);
    }
}
