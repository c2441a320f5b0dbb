"""A measured program: its output as it comes, its CPU time, and its end."""

import os
import pty
import re
import select
import shlex
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

PATIENCE_SECONDS = 90.0
Self = TypeVar("Self", bound="Process")


class Failed(Exception):
    """A measurement gave no result."""


def number(pattern: str, text: str) -> float:
    """The number that `pattern` captures in a tool's output."""
    found = re.search(pattern, text, re.MULTILINE)
    if not found:
        raise Failed(f"no /{pattern}/ in the output, which ends: {text[-400:]!r}")
    return float(found[1])


class Process:
    """Runs on a terminal, so that the program writes each line at once."""

    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self._terminal, their_end = pty.openpty()
        self.output = ""
        try:
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=their_end,
                stderr=their_end,
                start_new_session=True,
            )
        finally:
            os.close(their_end)

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._child.returncode is None:
            os.killpg(self._child.pid, signal.SIGKILL)
            self._child.wait()
        os.close(self._terminal)

    def _read(self, deadline: float) -> bool:
        """Takes in more output. False once there will be none."""
        wait = max(0.0, deadline - time.monotonic())
        if not select.select([self._terminal], [], [], wait)[0]:
            raise self._failure("hung")
        try:
            data = os.read(self._terminal, 1 << 16)
        except OSError:  # A terminal with no writer left reports EIO.
            return False
        self.output += data.decode(errors="replace").replace("\r", "")
        return bool(data)

    def _failure(self, what: str) -> Failed:
        return Failed(f"{shlex.join(self._command)} {what}: {self.output[-400:]!r}")

    def expect(self, pattern: str) -> re.Match[str]:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (found := re.search(pattern, self.output)):
            if not self._read(deadline):
                raise self._failure(f"ended before /{pattern}/")
        return found

    def finish(self) -> str:
        """Waits for a successful end and returns all the output."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._read(deadline):
            pass
        if status := self._child.wait():
            raise self._failure(f"ended with status {status}")
        return self.output

    def interrupt(self) -> None:
        self._child.send_signal(signal.SIGINT)

    def cpu_seconds(self) -> float | None:
        """CPU time of all threads so far, if it can be known."""
        # The clock that clock_getcpuclockid(3) would name.
        return time.clock_gettime((~self._child.pid << 3) | 2)

    def helper_wakeups(self) -> int:
        """How often threads other than the first have gone to sleep."""
        pid = self._child.pid
        helpers = (task for task in Path(f"/proc/{pid}/task").iterdir() if task.name != str(pid))
        pattern = r"^voluntary_ctxt_switches:\s+(\d+)"
        return sum(int(number(pattern, (task / "status").read_text())) for task in helpers)


class RemoteProcess(Process):
    """A program on another host. It gets SIGHUP when the connection ends."""

    def __init__(self, ssh: Sequence[str], host: str, command: Sequence[str]) -> None:
        self._reach = [*ssh, host]
        super().__init__([*ssh, "-tt", host, f"echo process $$; exec {shlex.join(command)}"])

    def interrupt(self) -> None:
        pid = self.expect(r"process (\d+)\n")[1]
        subprocess.run([*self._reach, f"kill -INT {pid}"], check=False, stdin=subprocess.DEVNULL)

    def cpu_seconds(self) -> None:
        return None
