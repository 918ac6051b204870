"""Runs `vagrant up` on the checkout's Vagrantfile, with libvirt and an emulator in namespaces of their own.

The box is made here, and already has what provisioning would download.
"""

import shutil
import tempfile
from pathlib import Path

from . import cache, product, rootfs, vm
from .state import CHECKOUT

_SCRIPTS = CHECKOUT / "sandbox/vagrant"
_AS_INIT = "timeout 3000 /mnt/host; exit"  # the shell stays, and reaps the orphans that libvirt waits for
_HOST_SUITE, _BOX_SUITE = "bookworm", "trixie"
_HOST = (
    *("vagrant", "vagrant-libvirt", "libvirt-daemon-system", "libvirt-clients", "qemu-system-x86", "qemu-utils"),
    *("dnsmasq-base", "iproute2", "iptables", "openssh-client", "rsync", "mount"),
)
_BOX = (
    *("minicondor", "docker.io", "docker-cli", "python3-venv", "busybox-static", "iproute2", "nftables", "iptables"),
    *("procps", "gcc", "libc6-dev", "systemd-sysv", "systemd-resolved", "dbus", "udev", "kmod"),
    *("linux-image-cloud-amd64", "tiny-initramfs", "openssh-server", "sudo", "rsync"),
)


def _root(name: str, suite: str, packages: tuple[str, ...]) -> Path:
    return cache.ensure(name, [suite, *packages], lambda root: rootfs.bootstrap(root, suite, packages))


def _ensure_box() -> Path:
    root = _root("root-box", _BOX_SUITE, _BOX)
    below = [root, product.ensure_dependencies(root)]

    def pack(box: Path) -> None:
        rootfs.build_layer(layer := box / "layer", below, _SCRIPTS, "/mnt/box")
        vm.make_disk([*below, layer], box / "disk.raw")
        for name in ("kernel", "initrd", "key"):
            (layer / "boot" / name).rename(box / name)
        shutil.rmtree(layer)

    return cache.ensure("box", [*(layer.name for layer in below), (_SCRIPTS / "box").read_text()], pack)


def trial() -> str:
    """Bring the hosts up, run a job of each kind, and return their ads as JSON. Nothing stays but the cache."""
    vm.ensure_tools()
    host, box = _root("root-vagrant", _HOST_SUITE, _HOST), _ensure_box()
    with tempfile.TemporaryDirectory(dir=cache.CACHE) as folder:
        (given := Path(folder, "given")).mkdir()
        (given / "source.tar").write_bytes(product.archive())
        shutil.copy(_SCRIPTS / "host", given)
        for file in box.iterdir():
            (given / file.name).hardlink_to(file)
        rootfs.build_layer(layer := Path(folder, "layer"), [host], given, "sh", "-c", _AS_INIT)
        return (layer / "root/ads.json").read_text()
