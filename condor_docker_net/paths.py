"""Where things live on a node. Running jobs refer to these paths, so they stay put across upgrades."""

from pathlib import Path

from .hooks import protocol

LIBEXEC = Path(protocol.LIBEXEC)
ENTER_HELPER = Path(protocol.ENTER_HELPER)
SOCKET = Path(protocol.SOCKET)
RUNTIME = SOCKET.parent
LOCK = RUNTIME / "daemon.lock"
JOURNAL = RUNTIME / "journal"
NAMESPACES = RUNTIME / "netns"
HOSTS = RUNTIME / "hosts"
CLOSED_INTERFACES = RUNTIME / "closed-interfaces.json"
SITE_DOCKER = RUNTIME / "site-docker"  # the site's own DOCKER, for hooks/docker.sh
PROXY_SOCKET = RUNTIME / "docker.sock"
PROXY_LINK = RUNTIME / "docker.link"
DRIVER_SOCKET = Path("/run/docker/plugins") / f"{protocol.DOCKER_NETWORK}.sock"
LOG = Path("/var/log/condor_docker_net/daemon.log")
OFFLINE = RUNTIME / "offline.conf"
DUTIES = Path("/var/lib/condor_docker_net/duties")
VOLUMES = Path("/var/lib/condor_docker_net-volumes")  # beside the ledger's directory, which users cannot enter
DEVICE_NODES = Path("/dev/condor_docker_net")  # /run is mounted nodev
