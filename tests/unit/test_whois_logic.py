"""The connection log and whois, on logs made for the purpose."""

from ipaddress import ip_address
from pathlib import Path

from condor_docker_net import paths
from condor_docker_net.accounting import whois
from condor_docker_net.accounting.connections import Connection, Log, Question
from condor_docker_net.accounting.ledger import Ledger
from condor_docker_net.network import conntrack, netlink
from condor_docker_net.values import Job, Record


def test_conntrack_events_as_the_kernel_sent_them():
    lines = Path(__file__).with_name("formats").joinpath("conntrack.hex").read_text().split()
    messages, asked = [one for line in lines for one in netlink.messages(bytes.fromhex(line))], []
    flows = list(conntrack.flows(iter(messages), lambda *facts: True))
    assert list(conntrack.flows(iter(messages), lambda *facts: asked.append(facts))) == []
    assert asked == [(flow.caller.address, flow.callee.address, flow.mark) for flow in flows]
    assert [(flow.is_over, flow.protocol, str(ip_address(flow.callee.address))) for flow in flows] == [
        (False, 17, "127.0.0.2"),
        (True, 17, "127.0.0.2"),
    ]
    assert (flows[0].caller.port, flows[0].caller_as.port, flows[0].called_as.port) == (40000, 50000, 9)


def connection(run_id, port, opened, forgotten=None):
    inside, node, remote = (ip_address(text).packed for text in ("198.18.0.1", "192.0.2.1", "192.0.2.2"))
    job = Job(f"ap#{run_id}", 1, 0, 1, run_id)
    return Connection(run_id, job, (6, False, inside, port, node, port, remote, 443), opened, forgotten)


def test_whois_by_time_and_for_jobs_that_are_not_behind_nat(tmp_path):
    ledger = Ledger(tmp_path / "ledger")
    modes = {"early": ("nat", "198.18.0.1"), "bridged": ("bridge", "192.0.2.9"), "bare": ("host", "192.0.2.1")}
    ledger.write([Record(name, Job("g", 1, 0, 1, name), 0, 100, 300, *mode) for name, mode in modes.items()], now=0)
    events = [connection("early", 5, 100), connection("early", 5, 0, 150), connection("early", 5, 200)]
    Log(paths.connections(ledger.path)).write([*events, connection("late", 5, 400)], [], 400, 100, 0)

    def owners(when, address=None, port=None):
        answer = whois.ask(ledger.path, Question(when, when, address and ip_address(address).packed, port))
        return [match["Owner"] for match in answer.matches]

    assert [owners(when, port=5) for when in (99, 120, 170, 250, 350, 500)] == [
        [],
        ["early"],
        [],
        ["early"],
        [],
        ["late"],
    ]
    assert owners(170, "198.18.0.1") == ["early"] and owners(170, "192.0.2.9", 77) == ["bridged"]
    assert {run.job.owner for run in whois.ask(ledger.path, Question(120, 120, None, 6)).suspects} == {
        "bridged",
        "bare",
    }


def test_the_connection_log_stops_growing_and_says_what_it_has_dropped(tmp_path):
    log, sizes = Log(tmp_path / "log"), []
    for turn in range(1, 9):
        log.write([connection(f"run{turn}", port, turn) for port in range(500)], [], turn, 1000, 0)
        sizes.append(log.path.stat().st_size)
    assert sizes[-1] <= sizes[3] * 1.1
    found, gaps = log.find(Question(0, 10, None, 7))
    assert [one.run_id for one in found] == ["run7", "run8"] and gaps[0].until == 6
