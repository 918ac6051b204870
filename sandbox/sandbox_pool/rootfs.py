"""Debian root file systems that hold a scheduler and Docker, and layers on top of them."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from . import cache, platforms
from .machine import SandboxError, apt_get, ensure_programs, run
from .state import Spec

SUITES = {25: "forky", 23: "trixie"}
BOOTABLE = 25
GRIDENGINE_SUITE = "trixie"  # later releases of Debian have dropped it
GRIDENGINE_PACKAGES = ("gridengine-master", "gridengine-exec", "gridengine-client")

PACKAGES = (
    *("docker.io", "docker-cli", "python3", "python3-venv"),
    *("busybox-static", "iproute2", "nftables", "iptables", "iperf3", "dnsmasq-base", "netbase"),
    *("openssh-client", "openssh-server", "sudo", "gcc", "libc6-dev"),
    *("procps", "util-linux", "mount", "tini"),
    *("docker-compose", "python3-docker"),
)
_KERNEL = "linux-image-cloud-amd64"
BOOT_PACKAGES = (
    *("systemd-sysv", "dbus", "udev", "kmod", "dmsetup", "e2fsprogs", "firewalld", "openvswitch-switch"),
    *(_KERNEL, "tiny-initramfs"),
)
DPKG_OPTIONS = (
    "force-unsafe-io",
    *(f"path-exclude=/usr/share/{folder}/*" for folder in ("doc", "info", "locale", "man")),
)

# Or the package would set up a cluster, for the machine that builds the root.
_NO_CLUSTER = "gridengine-common shared/gridengineconfig boolean false"

# How the machine reaches its mirror. The rest of `Acquire` describes its own version of apt.
_TRANSPORT_SETTING = re.compile(r"Acquire::(Check-Valid-Until|Check-Date|Retries|ForceIPv[46]|https?::\S+) ")

_IN_OVERLAY = """
lower=$1 layer=$2 scratch=$3 source=$4
shift 4
mount -t overlay overlay -o "lowerdir=$lower,upperdir=$layer,workdir=$scratch/work" "$scratch/root"
mount -t proc proc "$scratch/root/proc"
mount --rbind /dev "$scratch/root/dev"
mount --rbind -o ro "$source" "$scratch/root/mnt"
exec chroot "$scratch/root" /usr/bin/env -i PATH=/usr/sbin:/usr/bin LANG=C.UTF-8 "$@"
"""


def ensure_root(spec: Spec) -> Path:
    if spec.gridengine:
        name, suite, scheduler, boots = "gridengine", GRIDENGINE_SUITE, [*GRIDENGINE_PACKAGES], spec.vm
    else:
        name, suite, scheduler, boots = str(spec.condor), SUITES[spec.condor], ["minicondor"], spec.condor == BOOTABLE
        scheduler += ["python3-apt"] * boots  # for Ansible
    packages = (*scheduler, *PACKAGES, *(BOOT_PACKAGES if boots else ()))
    if spec.platform:
        name, packages = "platforms", (*packages, *platforms.PACKAGES)
    inputs = [suite, *packages, *DPKG_OPTIONS]
    return cache.ensure(f"root-{name}", inputs, lambda root: bootstrap(root, suite, packages))


def ensure_kernel(suite: str) -> Path:
    """Return a layer with the kernel of another release of Debian, and its modules."""

    def unpack(layer: Path) -> None:
        bootstrap(whole := layer / "whole", suite, [_KERNEL], "extract")
        (layer / "usr/lib").mkdir(parents=True)
        (whole / "lib/modules").rename(layer / "usr/lib/modules")
        (whole / "boot").rename(layer / "boot")
        shutil.rmtree(whole)

    return cache.ensure(f"kernel-{suite}", [_KERNEL], unpack)


def bootstrap(root: Path, suite: str, packages: Sequence[str], variant: str = "apt") -> None:
    ensure_programs({"mmdebstrap": "mmdebstrap"})
    # Should mmdebstrap be killed, its mounts go with the namespace.
    run(
        *("unshare", "--mount", "mmdebstrap", "--mode=root", f"--variant={variant}"),
        f"--include={','.join(packages)}",
        f'--essential-hook=echo {_NO_CLUSTER} | chroot "$1" debconf-set-selections',
        *(f"--dpkgopt={option}" for option in DPKG_OPTIONS),
        *(f"--aptopt={setting}" for setting in _transport_settings()),
        *(suite, root, f"deb {_mirror()} {suite} main"),
    )
    # It may hold a proxy's password, and the pool's users can read it.
    (root / "etc/apt/apt.conf.d/99mmdebstrap").unlink(missing_ok=True)


def build_layer(layer: Path, below: Sequence[Path], mnt: Path, *command: str) -> None:
    """Run a command offline in the stack `below` (lowest first), keeping what it writes in `layer`.

    It sees the folder `mnt` at /mnt.
    """
    scratch = layer.with_name(f"{layer.name}.overlay")
    for folder in (layer, scratch / "work", scratch / "root"):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        run(
            *("unshare", "--mount", "--net", "--uts", "--pid", "--kill-child"),
            *("sh", "-ec", _IN_OVERLAY, "sh", lowerdir(below), str(layer), str(scratch), str(mnt)),
            *command,
            shown=command,
        )
    finally:
        shutil.rmtree(scratch)


def lowerdir(layers: Sequence[Path]) -> str:
    """Overlayfs wants the highest layer first."""
    return ":".join(str(layer) for layer in reversed(layers))


def _transport_settings() -> list[str]:
    return [line for line in run("apt-config", "dump").splitlines() if _TRANSPORT_SETTING.match(line)]


def _mirror() -> str:
    # The security archive has the same origin, but another label.
    query = ("indextargets", "--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian")
    if not apt_get(*query).strip():
        apt_get("update")
    mirrors = apt_get(*query).split()
    if not mirrors:
        raise SandboxError("cannot build a root file system: apt has no source for Debian's main archive")
    return mirrors[0]
