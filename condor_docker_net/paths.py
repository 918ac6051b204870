"""The paths that we use on a host. Running jobs refer to them, so they must not change in an upgrade."""

from pathlib import Path

from .wire import protocol

LIBEXEC = Path(protocol.LIBEXEC)
ENTER_HELPER = Path(protocol.ENTER_HELPER)
NODE_CONF = LIBEXEC / "node.conf"
RELOAD_DUE = LIBEXEC / "reload-due"  # holds an empty file for each program that has yet to read ours
SOCKET = Path(protocol.SOCKET)
RUNTIME = SOCKET.parent
LOCK = RUNTIME / "daemon.lock"
SETUP_LOCK = RUNTIME / "setup.lock"
JOURNAL = RUNTIME / "journal"
NAMESPACES = RUNTIME / "netns"
HOSTS = RUNTIME / "hosts"
CLOSED_INTERFACES = RUNTIME / "closed-interfaces.json"
IPV6_WORN = RUNTIME / "ipv6-worn"  # a job in node mode has had an IPv6 address, which needs no default route
CONNTRACK_UNCOUNTED = RUNTIME / "conntrack-uncounted"
CHANGED_SYSCTLS = RUNTIME / "changed-sysctls.json"
TALLIES = RUNTIME / "tallies.json"
STAGE = Path(protocol.STAGE)
PROXY_SOCKET = RUNTIME / "docker.sock"
PROXY_LINK = RUNTIME / "docker.link"
DRIVER_SOCKET = Path("/run/docker/plugins") / f"{protocol.DOCKER_NETWORK}.sock"
LOG = Path("/var/log/condor_docker_net/daemon.log")
OFFLINE = RUNTIME / "offline.conf"
CONFIG_DIR = Path("/etc/condor_docker_net/config.d")  # the knobs, where they are not in HTCondor's configuration
SCHEDULER = CONFIG_DIR.with_name("scheduler")  # its name, unless it is HTCondor
DUTIES = Path("/var/lib/condor_docker_net/duties")
VOLUMES = Path("/var/lib/condor_docker_net-volumes")  # beside the ledger's directory, which users cannot enter
WHOIS = Path("/var/lib/condor_docker_net-whois")  # likewise; HTCondor serves these files to its administrators
DEVICE_NODES = Path("/dev/condor_docker_net")  # /run is mounted nodev

# Accounting's files, unless a knob says otherwise.
NODE_LEDGER = Path("/var/lib/condor_docker_net/ledger.sqlite")
AP_LEDGER = Path("/var/lib/condor_qacct/ledger.sqlite")
# On a host with both roles, the node's records reach the access point's ledger through this default folder.
LOCAL_EXPORTS = Path("/var/lib/condor_qacct/exports")
METRICS = Path("/var/lib/prometheus/node-exporter")
METRICS_FILE = "condor_docker_net.prom"
EPOCHS = "docker_net_epochs"  # below SPOOL: while that disk is full, the schedd starts no runs that we could miss


def connections(node_ledger: Path) -> Path:
    return node_ledger.with_name("connections.sqlite")
