"""The launcher in Python, for a node that has no compiled one. It performs the same steps as launcher.c.

It cannot hold a capability, and it starts only if Python starts with the job's environment and limits.
"""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from ..kernel import syscalls
from ..wire import client, protocol

_MAX_SHORT_FACT = 512
_PTRACE_TRACEME = 0


class Twin:
    def __init__(self, arguments: list[bytes], environment: dict[bytes, bytes]) -> None:
        self.arguments, self.environment = arguments, environment
        self.facts: list[bytes] = []
        self.descriptors: Sequence[int] = ()
        self.timeout, self.patience = 2, 0

    def relay(self, role: bytes) -> int:
        self.note(b"role", role)
        self.note(b"first", b"".join(self.arguments[:1])[:_MAX_SHORT_FACT])
        while True:
            reply = self._ask()  # the old reply's connection stays open until the new one has come
            self.descriptors = reply.descriptors
            try:
                self.perform(protocol.split_steps(list(reply.arguments)))
            except OSError as error:
                self.facts += [b"errno", b"%d" % (error.errno or 0), b"step", self.step[0]]
                self.facts += [b"object", b"".join(self.step[1:2])[:_MAX_SHORT_FACT], b"stage", b"failed"]

    def _ask(self) -> protocol.Reply:
        deadline = time.monotonic() + self.patience
        while True:
            try:
                reply = client.ask(b"launch", *self.facts, timeout=self.timeout)
            except client.Unreachable as error:
                why = [b"away", error.cause.encode()]
            else:
                if reply.word == protocol.STEPS:
                    return reply
                why = [b"refused", reply.arguments[-1]]
            if time.monotonic() >= deadline:
                request = protocol.encode(*self.facts, *why)[protocol.HEADER_BYTES :]
                done = subprocess.run([protocol.STAND_IN], input=request, stdout=subprocess.PIPE, env={}, check=True)
                return protocol.Reply(protocol.STEPS, protocol.decode(done.stdout)[1:])
            time.sleep(0.2)

    def perform(self, steps: list[list[bytes]]) -> None:
        """Perform the steps in order. Raise the OSError of the first one that fails and is not optional."""
        optional = skipped = 0
        for self.step in steps:
            name, *words = self.step
            optional, skipped = optional - 1, skipped - 1
            if name == b"try":
                optional = int(words[0])
            elif skipped < 0:
                try:
                    getattr(self, name.decode().replace("-", "_"))(*words)
                except OSError:
                    if optional < 0:
                        raise
                    skipped = optional

    def note(self, name: bytes, value: bytes) -> None:
        self.facts += [name, value.partition(b"\0")[0]]

    def wait(self, timeout: bytes, patience: bytes) -> None:
        self.timeout, self.patience = int(timeout), int(patience)

    def read(self, variable: bytes) -> None:
        content = b""
        source = 0 if variable == b"stdin" else self.environment.get(variable, b"")
        with contextlib.suppress(OSError), open(source, "rb", closefd=source != 0) as file:
            content = file.read()
        self.note(variable, content)

    def getenv(self, prefix: bytes) -> None:
        entries = (name + b"=" + value for name, value in self.environment.items())
        if found := next((entry for entry in entries if entry.startswith(prefix)), None):
            self.note(b"env", found[:_MAX_SHORT_FACT])

    def putenv(self, entry: bytes) -> None:
        self.environment.update([entry.partition(b"=")[::2]])

    def unsetenv(self, name: bytes) -> None:
        self.environment.pop(name, None)

    def take_arguments(self) -> None:
        self.facts += [field for argument in self.arguments for field in (b"argument", argument)]
        self.arguments = []

    def input(self, text: bytes) -> None:
        with open(os.memfd_create("input"), "w+b") as file:
            file.write(text)
            file.seek(0)
            os.dup2(file.fileno(), 0)

    def print(self, descriptor: bytes, text: bytes) -> None:
        with contextlib.suppress(OSError), open(int(descriptor), "wb", closefd=False) as file:
            file.write(text)

    def run(self, *words: bytes) -> None:
        done = subprocess.run([*words, *self.arguments], stdout=subprocess.PIPE, env=self.environment)
        self.note(b"output", done.stdout)
        self.note(b"status", b"%d" % done.returncode)

    def trial(self, program: bytes) -> None:
        def execute() -> None:
            try:
                syscalls.libc("ptrace", _PTRACE_TRACEME, 0, None, None)
            except OSError:
                return  # tracing is not allowed, so assume that the program is fine
            os.execv(program, [program])

        _in_child(execute)

    def sleep(self, seconds: bytes) -> None:
        time.sleep(int(seconds))

    def offer(self) -> None:
        def make_and_offer() -> None:
            syscalls.create()
            with contextlib.suppress(client.Unreachable):  # the next answer tells whether it was taken
                client.ask(b"offer", timeout=self.timeout)

        _in_child(make_and_offer)

    def setns(self, which: bytes, kind: bytes) -> None:
        syscalls.libc("setns", self.descriptors[int(which)], int(kind))

    def unshare(self, kinds: bytes) -> None:
        syscalls.libc("unshare", int(kinds))

    def mount(self, kind: bytes, target: bytes, flags: bytes) -> None:
        syscalls.libc("mount", kind, target, kind, int(flags), None)

    def unmount(self, target: bytes) -> None:
        syscalls.libc("umount2", target, 0)

    def attach(self, source: bytes, target: bytes, read_only: bytes) -> None:
        syscalls.attach(source, target, read_only=bool(int(read_only)))

    def write(self, path: bytes, text: bytes) -> None:
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o644)) as file:
            file.write(text)

    def escalate(self, *words: bytes) -> None:
        stack = b"%d" % resource.getrlimit(resource.RLIMIT_STACK)[0]
        hidden = {b"_" + name: value for name, value in self.environment.items()}
        _become([protocol.ENTER_HELPER.encode(), stack, *words, *self.arguments], hidden)

    def exec(self, *words: bytes) -> None:
        _become([*words, *self.arguments], self.environment)

    def exit(self, status: bytes) -> None:
        os._exit(int(status))


def original_environment() -> dict[bytes, bytes]:
    """Return the environment that we were started with. Python has since put LC_CTYPE into `os.environ`."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = (entry.partition(b"=") for entry in file.read().split(b"\0"))
            return {name: value for name, _, value in entries if name}
    except PermissionError:  # the starter runs some docker commands with two different uids; never a job
        return dict(os.environb)


def _become(argv: list[bytes], environment: dict[bytes, bytes]) -> NoReturn:
    """Exec `argv`; returns only by raising OSError."""
    # Python ignores SIGXFSZ and SIGPIPE, and exec inherits that. The starter ignores only SIGPIPE.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execve(argv[0], argv, environment)


def _in_child(work: Callable[[], None]) -> None:
    """Run `work` in a child and raise its OSError. A child that stops, as a traced one does at exec, is killed."""
    if not (child := os.fork()):
        try:
            work()
        except OSError as error:
            os._exit(error.errno or 1)
        finally:
            os._exit(0)
    status = os.waitpid(child, 0)[1]
    if os.WIFSTOPPED(status):
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    elif (number := os.waitstatus_to_exitcode(status)) > 0:
        raise OSError(number, os.strerror(number))


def main() -> int:
    role, *arguments = map(os.fsencode, sys.argv)
    return Twin(arguments, original_environment()).relay(os.path.basename(role))
