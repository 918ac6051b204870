"""A pool's life, which is the same whether it is native or a virtual machine."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn, Protocol

from . import cache, native, product, schedulers, vm
from .machine import SandboxError, run, say, tail
from .state import CHECKOUT, CONSOLE, FOLDER, GUEST_FILES_INSIDE, Spec, State, names

_SOURCE = "/opt/src"
_UNPACK = 'rm -rf "$0"; mkdir "$0"; tar -x -C "$0" --no-same-owner --touch; chmod -R a+rX "$0"'


class Backend(Protocol):
    PATIENCE: float

    def boot(self, state: State) -> None: ...
    def command(self, state: State, inside: Sequence[str]) -> list[str]: ...
    def halt(self, state: State) -> None: ...


def build(spec: Spec) -> None:
    (vm if spec.vm else native).build(spec)


def up(spec: Spec) -> None:
    with cache.locked(FOLDER):
        state = State.load()
        if state and state.spec == spec and state.provisioned and state.alive():
            _await_slots(state)
            return
        _remove()
        started = time.monotonic()
        FOLDER.mkdir()
        state = State(spec)
        try:
            state.save()
            _backend(state).boot(state)
            _provision(state)
            _await_slots(state)
            state.provisioned = True
            state.save()
        except (SandboxError, OSError):
            _show_logs(state)
            raise
        finally:
            if not state.provisioned:
                _remove()
        say(f"up after {time.monotonic() - started:.0f} s")


def down() -> None:
    with cache.locked(FOLDER):
        _remove()


def down_all(prefix: str) -> None:
    """Take down each pool whose name begins with `prefix`, even if one of them fails."""
    command = [sys.executable, str(CHECKOUT / "sandbox/pool"), "down"]
    downs = {
        name: subprocess.Popen(command, env=os.environ | {"DOCKER_NET_SANDBOX_NAME": name})
        for name in names()
        if name.startswith(prefix)
    }
    if failed := [repr(name) for name, process in downs.items() if process.wait()]:
        raise SandboxError(f"cannot take down the pools {', '.join(failed)}")


def sync() -> None:
    with cache.locked(FOLDER):
        state = _running()
        if not state.spec.checkout:
            raise SandboxError("cannot sync a stock pool; run `pool up` without --stock")
        _install_product(state)


def execute(command: Sequence[str], user: str, far: bool) -> NoReturn:
    """Become the command, so that its streams and exit status need no relaying."""
    words = _command(_running(), command, user, far)
    os.execvp(words[0], words)


def _backend(state: State) -> Backend:
    return vm if state.spec.vm else native


def _running() -> State:
    state = State.load()
    if not state or not state.alive():
        raise SandboxError("no pool is up; run `pool up`")
    return state


def _command(state: State, command: Sequence[str], user: str = "root", far: bool = False) -> list[str]:
    enter = [f"{GUEST_FILES_INSIDE}/enter", "far" if far else "pool", user]
    return _backend(state).command(state, [*enter, *command])


def _run(state: State, *command: str, stdin: bytes = b"", far: bool = False) -> str:
    return run(*_command(state, command, far=far), stdin=stdin, timeout=_backend(state).PATIENCE, shown=command)


def _provision(state: State) -> None:
    start = schedulers.start_gridengine if state.spec.gridengine else schedulers.start_htcondor
    start(state.spec, partial(_run, state), lambda: _install_product(state) if state.spec.checkout else None)


def _install_product(state: State) -> None:
    _run(state, "sh", "-ec", _UNPACK, _SOURCE, stdin=product.archive())
    _run(state, schedulers.PROVISION, "product", _SOURCE)
    if state.spec.two_hosts:
        _run(state, schedulers.PROVISION, "product", _SOURCE, far=True)


def _await_slots(state: State) -> None:
    lack: str | None = "the pool has stopped"
    deadline = time.monotonic() + _backend(state).PATIENCE
    while state.alive() and time.monotonic() < deadline:
        try:
            if not (lack := schedulers.lacks(state.spec, partial(_run, state))):
                return
        except SandboxError as error:
            lack = str(error)
        time.sleep(1 if state.spec.vm else 0.2)
    raise SandboxError(f"jobs cannot run: {lack}")


def _show_logs(state: State) -> None:
    if CONSOLE.exists() and CONSOLE.stat().st_size:
        say(f"the end of the console:\n{tail(CONSOLE.read_text(errors='replace'))}")
    if state.alive():
        with suppress(SandboxError):
            say(f"the end of the logs:\n{_run(state, f'{GUEST_FILES_INSIDE}/logs')}")


def _remove() -> None:
    if state := State.load():
        _backend(state).halt(state)
    if FOLDER.exists():
        shutil.rmtree(FOLDER)
