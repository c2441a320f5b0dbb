//! Runs a seccomp filter, which is a classic BPF program, as the kernel would.

use libc::*;

use super::Fate;
use super::calls::Call;

const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;

pub(super) fn run(program: &[sock_filter], call: &Call) -> Fate {
    // `struct seccomp_data`, in words.
    let mut data = [0; 16];
    data[..2].copy_from_slice(&[call.number as u32, AUDIT_ARCH_X86_64]);
    for (words, argument) in data[4..].chunks_mut(2).zip(call.arguments()) {
        words.copy_from_slice(&[argument as u32, (argument >> 32) as u32]);
    }
    match interpret(program, &data).map(|result| result & SECCOMP_RET_ACTION_FULL) {
        Some(SECCOMP_RET_ALLOW | SECCOMP_RET_LOG) => Fate::Runs,
        Some(SECCOMP_RET_ERRNO) => Fate::Fails,
        _ => Fate::Worse,
    }
}

pub fn may_kill_one_thread(program: &[sock_filter]) -> bool {
    let kills = |step: &sock_filter| step.k & SECCOMP_RET_ACTION_FULL == SECCOMP_RET_KILL_THREAD;
    program.iter().any(|step| u32::from(step.code) & 7 == BPF_RET && kills(step))
}

/// `None` for a program that the kernel would refuse, or that divides by zero.
fn interpret(program: &[sock_filter], data: &[u32; 16]) -> Option<u32> {
    let (mut a, mut x, mut memory, mut next) = (0u32, 0u32, [0; 16], 0);
    loop {
        let &sock_filter { code, jt, jf, k } = program.get(next)?;
        let code = u32::from(code);
        let operand = if code & BPF_X != 0 { x } else { k };
        let load = || match code & 0xe0 {
            BPF_ABS => data.get(k as usize / 4).copied(),
            BPF_IMM => Some(k),
            BPF_MEM => memory.get(k as usize).copied(),
            BPF_LEN => Some(size_of_val(data) as u32),
            _ => None,
        };
        next += 1;
        match code & 7 {
            BPF_LD => a = load()?,
            BPF_LDX => x = load()?,
            BPF_ST => *memory.get_mut(k as usize)? = a,
            BPF_STX => *memory.get_mut(k as usize)? = x,
            BPF_ALU => a = calculate(code & 0xf0, a, operand)?,
            BPF_JMP if code & 0xf0 == BPF_JA => next += k as usize,
            BPF_JMP => next += usize::from(if holds(code & 0xf0, a, operand)? { jt } else { jf }),
            BPF_RET => return Some(if code & BPF_A != 0 { a } else { k }),
            _ if code & BPF_TXA != 0 => a = x,
            _ => x = a,
        }
    }
}

fn calculate(operation: u32, a: u32, b: u32) -> Option<u32> {
    Some(match operation {
        BPF_ADD => a.wrapping_add(b),
        BPF_SUB => a.wrapping_sub(b),
        BPF_MUL => a.wrapping_mul(b),
        BPF_DIV => a.checked_div(b)?,
        BPF_AND => a & b,
        BPF_OR => a | b,
        BPF_XOR => a ^ b,
        BPF_LSH => a.wrapping_shl(b),
        BPF_RSH => a.wrapping_shr(b),
        BPF_NEG => a.wrapping_neg(),
        _ => return None,
    })
}

fn holds(comparison: u32, a: u32, b: u32) -> Option<bool> {
    Some(match comparison {
        BPF_JEQ => a == b,
        BPF_JGT => a > b,
        BPF_JGE => a >= b,
        BPF_JSET => a & b != 0,
        _ => return None,
    })
}

pub(super) const fn step(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: code as u16, jt, jf, k }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::Verdict;
    use super::*;

    fn obstacle(number: c_long, first_argument: c_int, action: u32) -> Option<&'static str> {
        let program = [
            step(BPF_LD | BPF_ABS, 0, 0, 0),
            step(BPF_JMP | BPF_JEQ, number as u32, 0, 3),
            step(BPF_LD | BPF_ABS, 16, 0, 0),
            step(BPF_JMP | BPF_JEQ, first_argument as u32, 0, 1),
            step(BPF_RET, action, 0, 0),
            step(BPF_RET, SECCOMP_RET_ALLOW, 0, 0),
        ];
        Verdict::of(&program).obstacle()
    }

    #[test]
    fn arguments_and_actions_both_count() {
        let fails = SECCOMP_RET_ERRNO | EPERM as u32;
        assert_eq!(obstacle(SYS_socket, AF_NETLINK, fails), Some("socket"));
        assert_eq!(obstacle(SYS_socket, AF_NETLINK, SECCOMP_RET_LOG), None);
        assert_eq!(obstacle(SYS_socket, AF_PACKET, SECCOMP_RET_KILL_PROCESS), None);
        assert_eq!(obstacle(SYS_munlock, -1, fails), None);
        assert_eq!(obstacle(SYS_munlock, -1, SECCOMP_RET_TRAP), Some("munlock"));
        assert_eq!(obstacle(SYS_sched_setaffinity, -1, SECCOMP_RET_KILL_PROCESS), None);
    }

    #[test]
    fn a_ban_on_executable_mappings_costs_only_verbs() {
        let program = [
            step(BPF_LD | BPF_ABS, 0, 0, 0),
            step(BPF_JMP | BPF_JEQ, SYS_mmap as u32, 0, 3),
            step(BPF_LD | BPF_ABS, 32, 0, 0),
            step(BPF_JMP | BPF_JSET, PROT_EXEC as u32, 0, 1),
            step(BPF_RET, SECCOMP_RET_KILL_PROCESS, 0, 0),
            step(BPF_RET, SECCOMP_RET_ALLOW, 0, 0),
        ];
        let verdict = Verdict::of(&program);
        assert_eq!(verdict.obstacle(), None);
        verdict.record();
        assert!(!super::super::admit_verbs() && super::super::allows_optional_calls());
    }

    proptest! {
        #[test]
        fn any_program_ends(steps: Vec<(u8, u8, u8, u8)>) {
            let make = |&(code, k, jt, jf): &(u8, u8, u8, u8)| step(code.into(), k.into(), jt % 4, jf % 4);
            let program: Vec<_> = steps.iter().map(make).collect();
            let can_return = program.iter().any(|it| u32::from(it.code) & 7 == BPF_RET);
            prop_assert!(interpret(&program, &[7; 16]).is_none() || can_return);
        }
    }
}
