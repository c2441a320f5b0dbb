//! The system calls that the library makes, itself or through libc and rdma-core.

use std::ffi::c_long;

use libc::*;

use super::Fate;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Required,
    /// It is made, and an error does no harm.
    MayFail,
    /// It is made only if every such call is allowed.
    Optional,
    /// Only rdma-core makes it, which is loaded only if every such call is allowed.
    ForVerbs,
    /// Likewise, for the link through a shared directory.
    ForSharedDirectory,
}

pub struct Call {
    symbol: &'static str,
    pub number: c_long,
    pub need: Need,
    /// The first arguments, as far as filters commonly look at them.
    known: &'static [i64],
}

/// An argument that varies. As a descriptor, an address or a size it is invalid.
const ANY: i64 = -1;
const RDMA_VERBS_IOCTL: i64 = 0xc018_1b01;
const NO_PROCESS: i64 = i32::MAX as i64;
const THREAD: c_int = CLONE_VM
    | CLONE_FS
    | CLONE_FILES
    | CLONE_SIGHAND
    | CLONE_THREAD
    | CLONE_SYSVSEM
    | CLONE_SETTLS
    | CLONE_PARENT_SETTID
    | CLONE_CHILD_CLEARTID;

impl Call {
    pub fn name(&self) -> &'static str {
        &self.symbol["SYS_".len()..]
    }

    pub fn arguments(&self) -> [usize; 6] {
        std::array::from_fn(|index| *self.known.get(index).unwrap_or(&ANY) as usize)
    }

    pub(super) fn bears(&self, fate: Fate) -> bool {
        match self.need {
            Need::Required => fate == Fate::Runs,
            Need::MayFail => fate != Fate::Worse,
            Need::Optional => true,
            Need::ForVerbs | Need::ForSharedDirectory => {
                fate != Fate::Worse || !super::is_admitted(self.need)
            }
        }
    }
}

macro_rules! calls {
    ($($need:ident: $($symbol:ident $(($($argument:expr),*))?),*;)*) => {
        pub const CALLS: &[Call] = &[$($(Call {
            symbol: stringify!($symbol),
            number: $symbol,
            need: Need::$need,
            known: &[$($($argument as i64),*)?],
        },)*)*];
    };
}

/// How many calls, from the first, a line in the log takes.
pub const FOR_LOGGING: usize = 9;

calls! {
    Required: SYS_close, SYS_fstat, SYS_getpid, SYS_open, SYS_ppoll, SYS_rt_sigpending,
        SYS_rt_sigprocmask, SYS_rt_sigtimedwait, SYS_write;

    Required: SYS_socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
        SYS_socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0),
        SYS_socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG),
        SYS_socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE),
        SYS_socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
        SYS_getsockopt(ANY, SOL_SOCKET, SO_COOKIE), SYS_getsockopt(ANY, SOL_SOCKET, SO_PEERCRED),
        SYS_getsockopt(ANY, SOL_TCP, TCP_INFO), SYS_setsockopt(ANY, SOL_SOCKET, SO_RCVBUF),
        SYS_setsockopt(ANY, SOL_TCP, TCP_NODELAY), SYS_accept4, SYS_bind, SYS_connect,
        SYS_getpeername, SYS_getsockname, SYS_listen, SYS_recvfrom, SYS_recvmsg, SYS_sendmsg,
        SYS_sendto, SYS_shutdown;
    MayFail: SYS_socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
        SYS_socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);

    Required: SYS_epoll_create1(EPOLL_CLOEXEC), SYS_epoll_ctl, SYS_epoll_pwait, SYS_epoll_wait,
        SYS_eventfd2(0, EFD_CLOEXEC), SYS_futex(ANY, FUTEX_WAIT), SYS_futex(ANY, FUTEX_CMP_REQUEUE),
        SYS_futex(ANY, FUTEX_WAKE | FUTEX_PRIVATE_FLAG),
        SYS_futex(ANY, FUTEX_WAIT_BITSET | FUTEX_PRIVATE_FLAG),
        SYS_nanosleep, SYS_poll, SYS_pselect6;
    MayFail: SYS_epoll_pwait2, SYS_sched_yield;

    Required: SYS_fcntl(ANY, F_DUPFD_CLOEXEC), SYS_fcntl(ANY, F_GETFD), SYS_fcntl(ANY, F_GETFL),
        SYS_fcntl(ANY, F_ADD_SEALS), SYS_fcntl(ANY, F_GET_SEALS), SYS_ioctl(ANY, FIONREAD),
        SYS_fstatfs, SYS_ftruncate, SYS_getdents64, SYS_memfd_create, SYS_newfstatat, SYS_openat,
        SYS_pread64, SYS_read, SYS_writev;
    MayFail: SYS_access, SYS_fallocate, SYS_fcntl(ANY, F_SETFD), SYS_lseek, SYS_readlink, SYS_statx;

    Required: SYS_mmap(0, ANY, PROT_NONE, MAP_SHARED),
        SYS_mmap(0, ANY, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS),
        SYS_mprotect(ANY, ANY, PROT_READ | PROT_WRITE), SYS_mremap, SYS_munmap;
    MayFail: SYS_brk, SYS_madvise(ANY, ANY, MADV_DONTDUMP), SYS_madvise(ANY, ANY, MADV_DONTFORK),
        SYS_madvise(ANY, ANY, MADV_DONTNEED), SYS_madvise(ANY, ANY, MADV_POPULATE_WRITE),
        SYS_mlock2, SYS_munlock;

    Required: SYS_clone(THREAD), SYS_exit, SYS_geteuid, SYS_getppid, SYS_getrandom(ANY, ANY, 0),
        SYS_gettid, SYS_kill(NO_PROCESS, 0), SYS_prlimit64(0, RLIMIT_NOFILE), SYS_rseq,
        SYS_rt_sigaction, SYS_rt_tgsigqueueinfo, SYS_sigaltstack;
    MayFail: SYS_capget, SYS_clone3, SYS_getcpu, SYS_prctl(PR_SET_NAME), SYS_rt_sigqueueinfo,
        SYS_set_robust_list, SYS_tgkill, SYS_tkill;

    Optional: SYS_sched_getaffinity, SYS_sched_getparam, SYS_sched_setaffinity,
        SYS_sched_setscheduler;
    ForVerbs: SYS_mmap(0, ANY, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_FIXED | MAP_DENYWRITE),
        SYS_fcntl(ANY, F_SETFL), SYS_ioctl(ANY, RDMA_VERBS_IOCTL);
    ForSharedDirectory: SYS_socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
        SYS_fchmodat, SYS_renameat, SYS_unlinkat;
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_manual_lists_exactly_the_calls_that_are_needed() {
        let manual = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/sandboxes.md");
        let page = std::fs::read_to_string(manual).unwrap();
        let lines = page.lines().filter_map(|line| line.strip_prefix("SystemCallFilter="));
        let listed: BTreeSet<_> = lines.flat_map(str::split_whitespace).collect();
        let needed = CALLS
            .iter()
            .filter(|it| matches!(it.need, Need::Required | Need::MayFail))
            .map(Call::name);
        assert_eq!(listed, needed.collect());
    }
}
