"""`make bench`: starts a sandbox of 1,000 slots, gives it the peers, and runs the measurements inside."""

import shutil
import subprocess
import sys
from pathlib import Path

SANDBOX = Path(__file__).resolve().parents[1] / "sandbox"
sys.path.insert(0, str(SANDBOX))

from sandbox_pool import cache, machine, rootfs  # noqa: E402

PEERS = "/opt/peers"
POOL = [sys.executable, str(SANDBOX / "pool")]


def fetch_peers(folder: Path) -> None:
    """CNI's plugins and netavark from the pool's own release of Debian, and prmon from conda-forge."""
    rootfs.bootstrap(folder / "all", rootfs.SUITES[25], ("containernetworking-plugins", "netavark"), "extract")
    for program in ("usr/lib/cni/bridge", "usr/lib/cni/host-local", "usr/lib/podman/netavark"):
        shutil.copy(folder / "all" / program, folder)
    shutil.rmtree(folder / "all")
    if not shutil.which("micromamba"):
        raise SystemExit("make bench needs micromamba on the PATH, to get prmon from conda-forge")
    where = ("-p", str(folder / "prmon"), "--relocate-prefix", f"{PEERS}/prmon")
    machine.run("micromamba", "create", "-qy", *where, "-c", "conda-forge", "prmon")


def main() -> int:
    peers = cache.ensure("peers", [rootfs.SUITES[25]], fetch_peers)
    try:
        subprocess.run([*POOL, "up", "--slots", "1000"], check=True)
        with subprocess.Popen(["tar", "-cC", peers, "."], stdout=subprocess.PIPE) as packer:
            unpack = f"mkdir -p {PEERS}; tar -xC {PEERS}; chmod -R a+rX {PEERS}"
            subprocess.run([*POOL, "exec", "--", "sh", "-ec", unpack], stdin=packer.stdout, check=True)
        inside = ["env", "-C", "/opt/src/benchmarks", "/opt/condor_docker_net/bin/python", "-um", "inside"]
        return subprocess.run([*POOL, "exec", "--", *inside, *sys.argv[1:]]).returncode
    finally:
        subprocess.run([*POOL, "down"], check=True)


if __name__ == "__main__":
    sys.exit(main())
