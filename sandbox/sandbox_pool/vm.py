"""The pool in a virtual machine, for systemd, cgroup v2 and Debian's kernel."""

import shlex
import shutil
import socket
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from . import cache, product, rootfs
from .machine import SandboxError, ensure_programs, run
from .platforms import PLATFORMS
from .state import CONSOLE, FOLDER, GUEST_FILES, GUEST_FILES_INSIDE, Process, Spec, State

PATIENCE = 600.0
"""Seconds that one step of starting may take."""

_DISK_SIZE = "24G"
_DISK = FOLDER / "disk.qcow2"
_SILENT_SECONDS = 90
_SSH_CONFIG = FOLDER / "ssh_config"
_KERNEL_ARGUMENTS = (
    "root=/dev/vda rootfstype=ext4 rootflags=noinit_itable rw console=ttyS0 net.ifnames=0 "
    # Each of these spares the emulator work. With random addresses it would translate a program anew at each start.
    "quiet mitigations=off init_on_alloc=0 nowatchdog cryptomgr.notests norandmaps"
)
_UNGUARDED = "audit=0 apparmor=0"

_PACK = """
mount -t overlay overlay -o "lowerdir=$1" "$2"
mkfs.ext4 -q -E lazy_itable_init=1,lazy_journal_init=1 -d "$2" "$3" "$4"
"""


def build(spec: Spec) -> Path:
    """Return the folder of the disk image and the kernel."""
    ensure_tools()
    return _ensure_image(spec)


def ensure_tools() -> None:
    ensure_programs(
        {
            "qemu-system-x86_64": "qemu-system-x86",
            "qemu-img": "qemu-utils",
            "mkfs.ext4": "e2fsprogs",
            "ssh": "openssh-client",
        }
    )


def make_disk(layers: Sequence[Path], disk: Path) -> None:
    (merged := disk.with_name("merged")).mkdir()
    run("unshare", "--mount", "sh", "-ec", _PACK, "sh", rootfs.lowerdir(layers), merged, disk, _DISK_SIZE)
    merged.rmdir()


def boot(state: State) -> None:
    """On a busy machine the emulated 5.10 kernel has hung before its first word, so such a start is repeated."""
    for _ in range(3):
        _start(state)
        deadline = time.monotonic() + PATIENCE
        while subprocess.run(command(state, ["true"]), input=b"", capture_output=True).returncode != 0:
            if not state.alive() or time.monotonic() > deadline:
                raise SandboxError("the virtual machine did not boot")
            if time.monotonic() > deadline - PATIENCE + _SILENT_SECONDS and not _has_begun():
                halt(state)
                break
            time.sleep(0.5)
        else:
            return
    raise SandboxError("the virtual machine's kernel hangs")


def _has_begun() -> bool:
    """Whether the guest has written to the console, or to its disk, whose file begins with only a header."""
    return CONSOLE.stat().st_size > 0 or _DISK.stat().st_size > 1 << 18


def _start(state: State) -> None:
    image = build(state.spec)
    run("qemu-img", "create", "-f", "qcow2", "-F", "raw", "-b", image / "disk.raw", _DISK)
    port = _free_port()
    _write_ssh_config(image, port)
    guards = PLATFORMS[state.spec.platform].kernel_arguments if state.spec.platform else _UNGUARDED

    with CONSOLE.open("ab") as console:
        qemu = subprocess.Popen(
            [
                *("qemu-system-x86_64", "-nodefaults", "-display", "none", "-serial", "stdio"),
                # Emulated, because build machines that are virtual themselves may offer a KVM that fails.
                *("-machine", "q35", "-accel", "tcg,thread=multi", "-cpu", "Nehalem", "-smp", "2", "-m", "5G"),
                *(
                    "-kernel",
                    f"{image}/kernel",
                    "-initrd",
                    f"{image}/initrd",
                    "-append",
                    f"{_KERNEL_ARGUMENTS} {guards}",
                ),
                *("-drive", f"file={_DISK},if=virtio,cache=unsafe,discard=unmap", "-device", "virtio-rng-pci"),
                *("-nic", f"user,model=virtio-net-pci,restrict=on,hostfwd=tcp:127.0.0.1:{port}-:22"),
            ],
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=console,
            stderr=console,
            start_new_session=True,
        )
    state.leader = Process.of(qemu.pid)
    state.save()


def command(state: State, inside: Sequence[str]) -> list[str]:
    """The machine's command that runs `inside` as root in the virtual machine."""
    # For a command that a signal ends, tini exits with 128 + the signal where ssh would say 255.
    return ["ssh", "-F", str(_SSH_CONFIG), "pool", f"exec tini -s -- {shlex.join(inside)}"]


def halt(state: State) -> None:
    if _SSH_CONFIG.exists():
        subprocess.run(["ssh", "-F", _SSH_CONFIG, "-O", "exit", "pool"], input=b"", capture_output=True)
    if state.leader:
        state.leader.kill()


def _ensure_image(spec: Spec) -> Path:
    root = rootfs.ensure_root(spec)
    # Also for a stock pool, which leaves them unused, so that one image serves both.
    below, variant = [root, product.ensure_dependencies(root)], []
    if spec.platform:
        below.append(kernel := rootfs.ensure_kernel(PLATFORMS[spec.platform].kernel_suite))
        variant = [spec.platform, *(path.name for path in kernel.glob("usr/lib/modules/*"))]

    def pack(image: Path) -> None:
        layer = image / "layer"
        rootfs.build_layer(
            *(layer, below, GUEST_FILES, "sh", "-ec"),
            *('cp -R /mnt "$0"; chmod -R a+rX "$0"; "$0/vm/prepare" "$@"', GUEST_FILES_INSIDE, *variant),
        )
        make_disk([*below, layer], image / "disk.raw")
        (layer / "boot/sandbox-kernel").rename(image / "kernel")
        (layer / "boot/sandbox-initrd").rename(image / "initrd")
        (layer / "etc/sandbox/client_key").rename(image / "client_key")
        (image / "known_hosts").write_text(f"pool {(layer / 'etc/sandbox/host_key.pub').read_text()}")
        shutil.rmtree(layer)

    files = [file.read_text() for file in sorted(GUEST_FILES.rglob("*")) if file.is_file()]
    return cache.ensure("vm", [*(layer.name for layer in below), *variant, _PACK, _DISK_SIZE, *files], pack)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _write_ssh_config(image: Path, port: int) -> None:
    settings = {
        "HostName": "127.0.0.1",
        "Port": port,
        "User": "root",
        "IdentityFile": f'"{image}/client_key"',
        "IdentitiesOnly": "yes",
        "HostKeyAlias": "pool",
        "UserKnownHostsFile": f'"{image}/known_hosts"',
        "BatchMode": "yes",
        "LogLevel": "ERROR",
        # A key exchange takes a second under emulation, so all commands share one connection.
        "ControlMaster": "auto",
        "ControlPath": f'"{FOLDER}/ssh"',
        "ControlPersist": "yes",
        # QEMU accepts connections, and keeps them open, whether or not the guest is there.
        "ConnectTimeout": 20,
        "ServerAliveInterval": 10,
    }
    _SSH_CONFIG.write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
