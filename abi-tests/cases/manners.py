"""A good guest: no cost where nothing is routed, and nothing left behind."""

import glob
import os
import resource
import select
import socket
import subprocess
import time

from suite import Gate, case, drain, kill, library_files, main, open_descriptors, until, warm, warm_pair
from af_rds_probe import bound, recv, sendto
from udp_probe import ANY, LO, call, child, client, epoll, python, server, udp

CLONE_NEWNS = 0x20000
TIME_WAIT = "06"
SESSIONS = "KEELGRAM_LINKS=tcp", "KEELGRAM_DISCOVERY_TIMEOUT=20s", "mixed"


def read(path):
    with open(path) as file:
        return file.read()


@case("mixed")
def no_routed_socket_means_no_thread_descriptor_library_or_output():
    code = """if True:
        import os, select, socket
        s, c, ep = socket.socket(type=2), socket.socket(type=2), select.epoll()
        ep.register(s, select.EPOLLIN)
        s.bind(("127.0.0.1", 6000))
        c.sendto(b"a", ("127.0.0.1", 6000))
        ep.poll(), s.recv(9), socket.create_server(("127.0.0.1", 47000)).close()
        maps = open("/proc/self/maps").read()
        print(os.listdir("/proc/self/fd"), len(os.listdir("/proc/self/task")))
        print("verbs" in maps, "rdmacm" in maps, "memfd" in maps)"""
    loaded, plain = (subprocess.run(python(code), env=env, capture_output=True, check=True) for env in (None, {}))
    assert (loaded.stdout, loaded.stderr) == (plain.stdout, b""), loaded


@case("KEELGRAM_LINKS=shm")
def shared_memory_alone_opens_no_port():
    held = warm(server(ANY), client()), bound()
    ports = [row for name in ("udp", "udp6", "tcp", "tcp6") for row in read(f"/proc/net/{name}").splitlines()[1:]]
    assert len(ports) == len(held[0]), ports


@case
def an_idle_process_uses_no_cpu():
    s, _ = warm_pair()
    rds, address = bound()
    sendto(rds, b"a", address)
    recv(rds)
    ep = epoll(s)
    time.sleep(0.5)
    before = resource.getrusage(resource.RUSAGE_SELF)
    ep.poll(2)
    after = resource.getrusage(resource.RUSAGE_SELF)
    assert after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime < 0.02
    assert after.ru_nvcsw - before.ru_nvcsw <= 10, after.ru_nvcsw - before.ru_nvcsw


@case(*SESSIONS)
def an_idle_session_uses_next_to_no_cpu():
    s, _ = warm_pair()
    assert " 01 " in read("/proc/net/tcp"), "no session is open"
    ep = epoll(s)
    before = time.process_time()
    ep.poll(2)
    assert time.process_time() - before < 0.05, time.process_time() - before


OVERFLOW = """if True:
    import os, socket, sys
    s, c = socket.socket(type=2), socket.socket(type=2)
    s.bind(("127.0.0.1", 47000))
    exec(sys.argv[1])
    for _ in range(2000):
        c.sendto(bytes(60000), ("127.0.0.1", 47000))"""


@case("KEELGRAM_LOG=trace", "KEELGRAM_STALL_TIMEOUT=0", "mixed")
def logs_go_to_standard_error_and_never_to_standard_output():
    finished = subprocess.run(python(OVERFLOW, "pass"), capture_output=True, check=True)
    assert finished.stdout == b"" and b"47000" in finished.stderr, finished


@case("KEELGRAM_LOG=trace", "KEELGRAM_STALL_TIMEOUT=0", "mixed")
def logs_stay_out_of_whatever_replaces_standard_error():
    ours, theirs = socket.socketpair()
    fd = theirs.fileno()
    subprocess.run(python(OVERFLOW, f"os.dup2({fd}, 2)"), pass_fds=[fd], stderr=subprocess.DEVNULL, check=True)
    assert not select.select([ours], [], [], 0)[0]


@case("mixed")
def a_bad_setting_is_named_and_the_program_runs_unrouted():
    environment = dict(os.environ, KEELGRAM_STALL_TIMEOUT="soon")
    check = "assert 'keelgram-inbox' not in open('/proc/self/maps').read()"
    finished = subprocess.run(python(OVERFLOW, check), env=environment, capture_output=True, text=True, check=True)
    (line,) = finished.stderr.splitlines()
    assert "KEELGRAM_STALL_TIMEOUT" in line and "soon" in line and finished.stdout == ""


@case
def sigkill_leaves_nothing_behind():
    def traces():
        tables = [f"/proc/net/{name}" for name in ("unix", "udp", "udp6", "tcp", "tcp6", "netlink")]
        files = [name for place in ("/dev/shm", "/tmp", "/run") for name in glob.glob(f"{place}/*")]
        # The kernel forgets a closed TCP connection by itself.
        rows = [row for table in tables for row in read(table).splitlines() if row.split()[3] != TIME_WAIT]
        return rows, files, os.listdir("."), glob.glob("/proc/[0-9]*")

    def work():
        held = warm_pair(), bound()
        assert library_files("inbox") and "keelgram" in read("/proc/net/unix")
        gate.open()
        Gate().wait()
        return held

    # Empty places to leave things in, which only this case sees.
    assert call("unshare", CLONE_NEWNS) == 0
    script = "mount --make-rprivate / && for place in /dev/shm /tmp /run; do mount -t tmpfs none $place; done"
    subprocess.run(script, shell=True, check=True)
    gate, before = Gate(), traces()
    worker = child(work)
    gate.wait()
    kill(worker)
    until(lambda: traces() == before)


@case(*SESSIONS)
def sigkill_leaves_nothing_of_a_session_behind():
    sigkill_leaves_nothing_behind()


@case
def closed_sockets_give_back_their_descriptors_and_memory():
    def churn(rounds):
        for _ in range(rounds):
            with server() as s, udp() as c:
                c.connect((LO, 47000))
                warm(s, c)[1].send(b"unread")
                drain(c)
        return len(open_descriptors()), read("/proc/self/maps").count("keelgram-inbox")

    early, late = churn(20), churn(300)
    assert late[0] <= early[0] + 4 and late[1] <= early[1] + 4, (early, late)


main()
