"""Building the helper for DOCKER_NET_ENTER = privileged."""

import os
import shutil
import struct
from importlib import resources

from ..errors import Error
from ..hooks import protocol
from ..paths import ENTER_HELPER
from ..system import PATH, run_program

CAP_SYS_ADMIN = 21
VFS_CAP_REVISION_2 = 0x02000000
VFS_CAP_FLAGS_EFFECTIVE = 1
_CAPABILITY = struct.pack("<5I", VFS_CAP_REVISION_2 | VFS_CAP_FLAGS_EFFECTIVE, 1 << CAP_SYS_ADMIN, 0, 0, 0)
_FLAGS = (
    "-O2",
    "-Wall",
    "-D_FORTIFY_SOURCE=2",
    "-fstack-protector-strong",
    "-fPIE",
    "-pie",
    "-Wl,-z,relro,-z,now",
)


def require_compiler() -> None:
    if not shutil.which("cc", path=PATH):
        raise Error("DOCKER_NET_ENTER = privileged needs a C compiler for its helper; install gcc and run setup again")


def install() -> None:
    """setcap cap_sys_admin=ep, on a file that takes the old one's place only when it is complete."""
    source = resources.files("condor_docker_net.hooks").joinpath("enter.c").read_text()
    scratch = ENTER_HELPER.with_name(".enter.new")
    definitions = (f'-DSOCKET_PATH="{protocol.SOCKET}"', f'-DPROTOCOL_VERSION="{protocol.VERSION.decode()}"')
    try:
        run_program("cc", *_FLAGS, *definitions, "-o", str(scratch), "-x", "c", "-", stdin=source, timeout=300)
        scratch.chmod(0o755)
        os.setxattr(scratch, "security.capability", _CAPABILITY)
        scratch.replace(ENTER_HELPER)
    except OSError as error:
        raise Error(f"cannot give {ENTER_HELPER} its capability: {error.strerror}") from None
    finally:
        scratch.unlink(missing_ok=True)
