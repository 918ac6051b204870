"""Other projects' programs for tests, unpacked from the machine's Debian mirror and not installed."""

import subprocess


def unpack(package, folder):
    """The package, and those of its dependencies that the machine lacks, below `folder`."""
    archives = folder / "archives"
    (archives / "partial").mkdir(parents=True)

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
