"""Where accounting's files are unless a knob says otherwise. condor_qacct reads this, so it imports little."""

from pathlib import Path

NODE_LEDGER = Path("/var/lib/condor_docker_net/ledger.sqlite")
AP_LEDGER = Path("/var/lib/condor_qacct/ledger.sqlite")
# On a host that has both roles, this takes the node's records to its access point with nothing to configure.
LOCAL_EXPORTS = Path("/var/lib/condor_qacct/exports")
METRICS = Path("/var/lib/prometheus/node-exporter")
METRICS_FILE = "condor_docker_net.prom"
EPOCHS = "docker_net_epochs"  # below SPOOL: while that disk is full, the schedd starts no runs that we could miss


def connections(node_ledger: Path) -> Path:
    return node_ledger.with_name("connections.sqlite")
