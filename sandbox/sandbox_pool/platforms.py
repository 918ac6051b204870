"""Variants of the virtual machine, which have the nearest things in Debian to what sites run.

`guest/vm/NAME` turns a variant's services on.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Platform:
    kernel_suite: str  # the release of Debian whose kernel it boots
    kernel_arguments: str


PLATFORMS = {
    "like-el": Platform("bullseye", "security=selinux enforcing=0 audit=1"),
    "like-ubuntu": Platform("bookworm", "security=apparmor audit=1"),
}
# All variants share one root.
PACKAGES = (
    *("selinux-policy-default", "policycoreutils", "selinux-utils", "network-manager", "dnf"),
    *("apparmor", "ufw", "auditd"),
)
