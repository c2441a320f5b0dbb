//! The few `syscall` instructions through which all of a Go program's sockets, threads and children
//! pass.

use std::ops::Range;

use super::functions::Table;
use super::{Unknown, Version};
use crate::Image;

const SYSCALL: &[u8] = b"\x0f\x05";

/// A function in Go's assembly, and the instructions just before its `syscall`. They are long enough
/// to make way for a jump, work at any address, and are entered only at their start.
#[derive(Clone, Copy)]
struct Stub {
    name: &'static str,
    lead_in: &'static [u8],
}

const fn stub(name: &'static str, lead_in: &'static [u8]) -> Stub {
    Stub { name, lead_in }
}

/// Each loads the number of its call.
const RUNTIME: [Stub; 4] = [
    stub("runtime.exit", b"\xb8\xe7\0\0\0"),
    stub("runtime.exitThread", b"\xb8\x3c\0\0\0"),
    stub("runtime.clone", b"\xb8\x38\0\0\0"),
    stub("runtime.settls", b"\x48\xc7\xc0\x9e\0\0\0"),
];
/// From Go 1.20 on these calls go through `Syscall6`.
const EPOLL: [Stub; 4] = [
    stub("runtime.epollcreate", b"\xb8\xd5\0\0\0"),
    stub("runtime.epollcreate1", b"\xb8\x23\x01\0\0"),
    stub("runtime.epollctl", b"\xb8\xe9\0\0\0"),
    stub("runtime.epollwait", b"\xb8\x19\x01\0\0"),
];
/// `mov rax, [rsp + 8]; pop r12`. The linker drops it from a program that starts no other.
const VFORK: Stub = stub("syscall.rawVforkSyscall", b"\x48\x8b\x44\x24\x08\x41\x5c");

fn required_stubs(version: Version) -> Vec<Stub> {
    let general = match version.0 {
        ..=22 => "runtime/internal/syscall.Syscall6",
        23..=25 => "internal/runtime/syscall.Syscall6",
        26.. => "internal/runtime/syscall/linux.Syscall6",
    };
    // `mov rsi, rcx; mov rdi, rbx`
    let mut stubs = vec![stub(general, b"\x48\x89\xce\x48\x89\xdf")];
    stubs.extend(RUNTIME);
    stubs.extend(EPOLL.iter().filter(|_| version.0 < 20));
    stubs
}

#[derive(Clone, Copy, Debug)]
pub struct Site {
    /// The address of the `syscall` instruction.
    pub call: usize,
    /// The instructions that end there, which may be moved elsewhere.
    pub lead_in: &'static [u8],
}

pub struct Sites {
    pub all: Vec<Site>,
    /// The segment that holds them.
    pub code: Range<usize>,
}

impl Sites {
    pub(super) fn find(
        image: &Image<'_>,
        version: Version,
        table: &Table<'_>,
    ) -> Result<Self, Unknown> {
        let mut missing = required_stubs(version);
        missing.push(VFORK);
        let (mut all, mut starts_programs) = (Vec::new(), false);
        for function in table.functions() {
            starts_programs |= function.is(VFORK.name);
            // A wrapper for the other calling convention has the same name, and no site.
            missing.retain(|stub| {
                let found = function.is(stub.name).then(|| stub.site_in(image, &function.code));
                all.extend(found.flatten());
                found.flatten().is_none()
            });
            // A package comes after those that it imports, so most of a program is never read.
            if missing.is_empty() {
                break;
            }
        }
        if let Some(stub) = missing.iter().find(|it| starts_programs || it.name != VFORK.name) {
            return Err(Unknown::Function(stub.name));
        }
        let code = all.first().and_then(|site| image.code_around(site.call));
        let code = code.filter(|code| all.iter().all(|site| code.contains(&site.call)));
        Ok(Self { all, code: code.ok_or(Unknown::FunctionTable)? })
    }
}

impl Stub {
    fn site_in(&self, image: &Image<'_>, function: &Range<usize>) -> Option<Site> {
        let code = image.bytes_from(function.start)?.get(..function.len())?;
        let mut windows = code.windows(self.lead_in.len() + SYSCALL.len());
        let place = windows.position(|bytes| bytes.strip_prefix(self.lead_in) == Some(SYSCALL))?;
        Some(Site { call: function.start + place + self.lead_in.len(), lead_in: self.lead_in })
    }
}
