import argparse
import os
import platform
import sys
import time
import traceback
from pathlib import Path

from . import accuracy, crowd, pool, sharing, starting

PARTS = {
    "path": starting.path,
    "stream": starting.stream,
    "docker": starting.docker_stream,
    "burst": starting.burst,
    "commands": starting.commands,
    "accuracy": accuracy.compare,
    "modes": crowd.modes,
    "crowd": crowd.watching,
    "priority": sharing.priority,
    "sharing": sharing.cost,
    "scale": crowd.scale,  # last, as it leaves the node full
}


def stolen() -> tuple[int, int]:
    """Ticks that the hypervisor gave to others, and all."""
    ticks = [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]
    return ticks[7], sum(ticks)


def main() -> int:
    status = 0
    parser = argparse.ArgumentParser(prog="make bench PARTS=")
    parser.add_argument("parts", nargs="*", choices=PARTS)
    parts = [part for part in PARTS if part in (parser.parse_args().parts or PARTS)]
    pool.prepare()
    print(f"{os.cpu_count()} cores, Linux {platform.release()}; median (least to most)")
    for part in parts:
        before, began = stolen(), time.monotonic()
        print(f"\n{part}")
        try:
            PARTS[part]()
        except Exception:  # the other parts are still worth having
            traceback.print_exc()
            status = 1
            pool.settle()
        lost, total = (new - old for new, old in zip(stolen(), before, strict=True))
        print(f"  (took {time.monotonic() - began:.0f} s; the hypervisor kept {lost / total:.0%} of the processors)")
    return status


sys.exit(main())
