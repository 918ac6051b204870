"""The command line of `sandbox/pool`."""

import argparse
import os
import re
import signal

from . import pool, rootfs, vagrant
from .machine import SandboxError, say
from .platforms import PLATFORMS
from .state import CHECKOUT, NAME, Spec, names

# The name is part of the path of the VM's control socket, which may have 107 bytes.
_VALID_NAME = re.compile(r"[A-Za-z0-9_-]{0,40}")


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    if arguments.verb in ("up", "build") and arguments.platform:
        arguments.vm = True
        if arguments.gridengine:
            parser.error("--platform runs only HTCondor")
    if arguments.verb in ("up", "build") and arguments.vm and arguments.condor != rootfs.BOOTABLE:
        parser.error(f"--vm boots only --condor {rootfs.BOOTABLE}")
    if arguments.verb in ("up", "build") and arguments.gridengine and arguments.condor != rootfs.BOOTABLE:
        parser.error("a pool runs either --gridengine or --condor")
    if not _VALID_NAME.fullmatch(NAME):
        parser.error(f"DOCKER_NET_SANDBOX_NAME is {NAME!r}; use at most 40 letters, digits, - and _")
    if os.geteuid() != 0:
        say("the sandbox needs root; try sudo")
        return 1

    # The pool's users must be able to read what is built for them.
    os.umask(0o022)
    os.environ["PATH"] = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
    # So that a terminated `up` cleans up as an interrupted one does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        match arguments.verb:
            case "up":
                checkout = None if arguments.stock else str(CHECKOUT)
                layout = arguments.two_hosts, arguments.default_intervals, arguments.gridengine, arguments.platform
                pool.up(Spec(arguments.condor, arguments.vm, arguments.slots, checkout, *layout))
            case "exec":
                pool.execute(arguments.command, arguments.user, arguments.far)
            case "sync":
                pool.sync()
            case "down" if arguments.prefix is not None:
                pool.down_all(arguments.prefix)
            case "down":
                pool.down()
            case "vagrant":
                print(vagrant.trial())
            case "list":
                for name in names():
                    print(name or "(default)")
            case "build":
                kind = {"gridengine": arguments.gridengine, "platform": arguments.platform}
                pool.build(Spec(arguments.condor, arguments.vm, 0, str(CHECKOUT), **kind))
    except (SandboxError, OSError) as error:
        say(str(error))
        return 1
    except KeyboardInterrupt:
        say("interrupted")
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pool",
        description="A real, throwaway HTCondor or Grid Engine pool on this machine, with no route to anywhere else.",
        epilog="Pools with different values of $DOCKER_NET_SANDBOX_NAME run side by side. "
        "Their cache is in $DOCKER_NET_SANDBOX_CACHE, by default /var/cache/condor_docker_net-sandbox. "
        "Delete it, with all pools down, to get newer packages.",
    )
    verbs = parser.add_subparsers(dest="verb", required=True)

    up = verbs.add_parser("up", help="start the pool, replacing a different one; return when jobs can run")
    build = verbs.add_parser("build", help="only put into the cache what `up` would need")
    for verb in (up, build):
        verb.add_argument("--condor", type=int, choices=rootfs.SUITES, default=25, help="its version (default 25)")
        verb.add_argument("--gridengine", action="store_true", help="Grid Engine instead of HTCondor")
        verb.add_argument("--vm", action="store_true", help="in an emulated machine with systemd and cgroup v2")
        verb.add_argument("--platform", choices=PLATFORMS, help="in a variant of that machine, with an older kernel")
    up.add_argument("--stock", action="store_true", help="without the plugin")
    up.add_argument("--two-hosts", action="store_true", help="with the access point or qmaster on the far host")
    up.add_argument("--default-intervals", action="store_true", help="updating its ads as seldom as a real pool")
    up.add_argument("--slots", type=_positive, default=8, metavar="N", help="jobs at a time (default 8)")

    execute = verbs.add_parser("exec", help="run a command in the pool")
    execute.add_argument("--user", default="root", metavar="NAME", help="alice or bob, say (default root)")
    execute.add_argument("--far", action="store_true", help="on the host across the pool's uplink")
    execute.add_argument("command", nargs=argparse.REMAINDER, action=_Command, metavar="-- CMD...")

    verbs.add_parser("sync", help="install this checkout into the running pool again, and run its setup")
    down = verbs.add_parser("down", help="remove all but the cache")
    down.add_argument("--prefix", metavar="TEXT", help="of every pool whose name begins with TEXT")
    verbs.add_parser("vagrant", help="run vagrant/ on emulated hosts, and print the ads of two jobs")
    verbs.add_parser("list", help="name the pools that are up")
    return parser


class _Command(argparse.Action):
    """All that follows the options. With nargs="+", argparse would drop a `--` from the command itself."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        assert isinstance(values, list)
        namespace.command = values[1:] if values[:1] == ["--"] else values
        if not namespace.command:
            parser.error("a command is required")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return int(text)
