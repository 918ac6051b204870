"""Other projects' programs for tests, unpacked from the machine's Debian mirror and not installed."""

import contextlib
import subprocess

from harness import sandbox

LENT = "/opt/lent"


def unpack(package, folder):
    """The package, and those of its dependencies that the machine lacks, below `folder`."""
    archives = folder / "archives"
    (archives / "partial").mkdir(parents=True, exist_ok=True)

    def apt(*arguments, check=True):
        quietly = ["-qq", "-o", "APT::Sandbox::User=root", "-o", "Debug::NoLocking=1"]
        return subprocess.run(["apt-get", *quietly, *arguments], check=check, stdout=subprocess.DEVNULL).returncode

    options = "--download-only", "--reinstall", "--no-install-recommends", "-o", f"Dir::Cache::archives={archives}"
    if apt("install", *options, package, check=False):
        apt("update")
        apt("install", *options, package)
    for archive in archives.glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", archive, folder], check=True)
    return folder


@contextlib.contextmanager
def lent(pool, folder, *packages):
    """The packages in the pool, setuid bits included. Yields shell text that lets a job find them."""
    for package in packages:
        unpack(package, folder)
    with pool.changed(f"mkdir {LENT}", f"rm -r {LENT}"):
        with subprocess.Popen(["tar", "-cC", folder, "--exclude=archives", "."], stdout=subprocess.PIPE) as packer:
            sandbox("exec", "--", "tar", "-xC", LENT, stdin=packer.stdout, check=True)
        pool.sh(f"chmod 755 {LENT}")
        libraries = ":".join(pool.sh(f"find {LENT} -type d -name '*-linux-gnu*'").split())
        yield f"export PATH={LENT}/bin:{LENT}/usr/bin:$PATH LD_LIBRARY_PATH={libraries}\n"
