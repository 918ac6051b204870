"""Compiles the launcher for the wheel or for `setup`. The wheel's build loads this file alone: import none of ours."""

import os
import runpy
import shlex
import subprocess
import tempfile
from pathlib import Path

FOLDER = Path(__file__).parent
BUILT = FOLDER / "launcher"  # in a wheel
_FLAGS = "-std=gnu11 -O2 -Wall -Wextra -U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=2 -fstack-protector-strong"
_LINKING = "-fPIE -static-pie -s -Wl,-z,relro,-z,now,--build-id=none"


class CannotCompile(Exception):
    """The launcher could not be compiled. The text is the compiler's error."""


def compile_launcher(*more_flags: str) -> bytes:
    protocol = runpy.run_path(str(FOLDER.parent / "wire/protocol.py"))
    constants = {
        "SOCKET_PATH": protocol["SOCKET"],
        "LIBEXEC": protocol["LIBEXEC"],
        "PROTOCOL_VERSION": protocol["VERSION"].decode(),
    }
    compiler = shlex.split(os.environ.get("CC") or "cc")
    flags = [*_FLAGS.split(), *_LINKING.split(), *(f'-D{name}="{value}"' for name, value in constants.items())]
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch, "launcher")
        command = [*compiler, *flags, *more_flags, "-o", str(program), "launcher.c", "reply.c"]
        try:
            done = subprocess.run(command, cwd=FOLDER, capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise CannotCompile(f"cannot run the C compiler {compiler[0]}: {error.strerror}") from None
        if done.returncode:
            raise CannotCompile(f"{compiler[0]} failed: {done.stderr.strip()}")
        return program.read_bytes()
