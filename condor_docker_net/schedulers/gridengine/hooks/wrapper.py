"""The `shepherd_cmd`. It stays as the shepherd's parent, passes execd's signals on, and amends the final usage.

To execd this process is the shepherd, and to the daemon it is the run's supervisor.
"""

import contextlib
import os
import signal
import time

from ....kernel.syscalls import libc
from ....launcher.twin import original_environment
from ....wire import protocol
from . import entering, site, spool
from .entering import ask

_PR_SET_NAME = 15
# To a shepherd these mean: kill, send the signal in the file `signal`, migrate, resume, s_rt or s_vmem, and s_cpu.
_PASSED_ON = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT, signal.SIGUSR1, signal.SIGUSR2}
_AWAITED = {*_PASSED_ON, signal.SIGCHLD}
_FINISH_SECONDS = 120


def main() -> int:
    # If we died without leaving this file, execd would put all of the host's queues into an error state.
    spool.write("exit_status", b"%d\n" % spool.TRY_AGAIN)
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    libc("prctl", _PR_SET_NAME, site.WRAPPER_NAME.encode(), 0, 0, 0)
    os.setpgid(0, 0)
    spool.write("pid", b"%d\n" % os.getpid())
    with entering.as_root():
        known, environment = site.load(), original_environment()
    reader, writer = os.pipe()
    if not (child := os.fork()):
        signal.pthread_sigmask(signal.SIG_SETMASK, {*blocked, *_PASSED_ON})
        os._exit(entering.become_shepherd(known, environment, writer))
    os.close(writer)
    status = os.waitstatus_to_exitcode(_Supervisor(child).wait())
    if os.read(reader, 1):
        _finish()
    if status < 0:  # as an exit status, this would have execd run the job again
        os.kill(os.getpid(), signal.SIGKILL)
    return status


class _Supervisor:
    def __init__(self, shepherd: int) -> None:
        self._shepherd, self._began = shepherd, time.monotonic()
        self._has_pid_file = False
        self._is_suspended = False
        self._news_due: float | None = None  # when to tell the daemon of that

    def wait(self) -> int:
        """Pass signals on until the shepherd has ended, and return its wait status."""
        while True:
            now = time.monotonic()
            pauses = [] if self._has_pid_file else [min(0.02 + (now - self._began) / 4, 5)]
            pauses += [] if self._news_due is None else [max(self._news_due - now, 0)]
            received = signal.sigtimedwait(_AWAITED, min(pauses)) if pauses else signal.sigwaitinfo(_AWAITED)
            ended, status = os.waitpid(self._shepherd, os.WNOHANG)
            if ended:
                return status
            if received and received.si_signo in _PASSED_ON:
                self._note(received.si_signo)
                os.kill(self._shepherd, received.si_signo)
            self._claim_pid_file()
            if self._news_due is not None and time.monotonic() >= self._news_due:
                reply = ask(b"shepherd-suspended", b"%d" % self._is_suspended, patience=0, timeout=2)
                self._news_due = time.monotonic() + 1 if reply.word == protocol.REFUSED else None

    def _note(self, number: int) -> None:
        if number == signal.SIGTTIN and spool.read("signal").strip() == b"%d" % signal.SIGSTOP:
            notice = spool.pairs(spool.read("config")).get(b"notify", b"")  # with qsub -notify, the job is warned first
            self._is_suspended, self._news_due = True, time.monotonic() + (int(notice) if notice.isdigit() else 0)
        elif number == signal.SIGCONT and self._is_suspended:
            self._is_suspended, self._news_due = False, 0

    def _claim_pid_file(self) -> None:
        """Replace the shepherd's pid by ours. A restarted execd reads `usage` as soon as that process has gone."""
        own = b"%d\n" % os.getpid()
        if not self._has_pid_file and spool.read("pid") not in (b"", own):
            with contextlib.suppress(OSError):  # the spool's disk is full
                spool.write("pid", own)
                self._has_pid_file = True


def _finish() -> None:
    """End the run. If the daemon stays away, execd gets the shepherd's own figures, and the ledger ours later."""
    reply = ask(b"shepherd-finish", spool.read("usage"), patience=_FINISH_SECONDS, timeout=_FINISH_SECONDS)
    if reply.word == protocol.OK:
        usage, status, reason = reply.arguments[:3]
        with contextlib.suppress(OSError):
            if usage:
                spool.write("usage", usage)
            if status:
                spool.fail(int(status), reason)
