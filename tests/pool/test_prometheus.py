"""The alert rules and the dashboard that we ship, with the real promtool, Prometheus and node_exporter."""

import json
import re
import shlex
import subprocess
from urllib.parse import urlencode

import debian
import pytest
from harness import CHECKOUT, MB, PAUSE, fails, get, put

RULES = CHECKOUT / "monitoring/alerts.yml"
METRICS = "/var/lib/prometheus/node-exporter"
MINUTES = 1600
HEALTHY = {
    "last_update_time_seconds": f"0+60x{MINUTES}",
    **dict.fromkeys(("enabled", "healthy"), f"1x{MINUTES}"),
    **dict.fromkeys(("warnings", "task_failures_total"), f"0x{MINUTES}"),
    "waiting_records": " ".join(["0 1 2"] * (MINUTES // 3)),
    "ended_runs_total": f"0+10x{MINUTES}",
    "unreported_runs_total": f"0+1x{MINUTES}",
    'refused_starts_total{outcome="hold"}': f"0+5x{MINUTES}",
    'build_info{version="1"}': f"1x{MINUTES}",
}
FAULTS = [
    (None, {}),
    (None, {"enabled": f"0x{MINUTES}", "healthy": f"0x{MINUTES}", "last_update_time_seconds": f"0x{MINUTES}"}),
    ("DockerNetDaemonSilent", {"last_update_time_seconds": f"0x{MINUTES}"}),
    ("DockerNetUnhealthy", {"healthy": f"0x{MINUTES}"}),
    ("DockerNetWarnings", {"warnings": f"2x{MINUTES}"}),
    ("DockerNetStartsFail", {'refused_starts_total{outcome="requeue"}': f"0+1x{MINUTES}"}),
    ("DockerNetTotalsMissAds", {"unreported_runs_total": f"0+10x{MINUTES}"}),
    ("DockerNetLedgerBehind", {"waiting_records": f"1+1x{MINUTES}"}),
    ("DockerNetTaskFailures", {"task_failures_total": f"0x1480 1x{MINUTES}"}),
    ("DockerNetVersionsDiffer", {'build_info{version="2"}': f"1x{MINUTES}"}),
]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    for package in ("prometheus", "prometheus-node-exporter"):
        debian.unpack(package, folder)
    return folder / "usr/bin"


def test_each_alert_fires_for_its_own_fault_and_for_no_other(programs, tmp_path):
    def case(alert, fault):
        series = [{"series": f"condor_docker_net_{name}", "values": text} for name, text in (HEALTHY | fault).items()]
        firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] * bool(alert)
        query = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "25h"}
        return {"interval": "1m", "input_series": series, "promql_expr_test": [query | {"exp_samples": firing}]}

    assert set(re.findall(r"alert: (\w+)", RULES.read_text())) == {alert for alert, _ in FAULTS if alert}
    cases = {"rule_files": [str(RULES)], "tests": [case(*each) for each in FAULTS]}
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    subprocess.run([programs / "promtool", "check", "rules", RULES], check=True)
    subprocess.run([programs / "promtool", "test", "rules", tmp_path / "cases.json"], check=True)


def test_every_query_of_the_dashboard_and_the_rules_finds_data(pool, programs, tmp_path, losses):
    def ask(path, **parameters):
        url = shlex.quote(f"http://127.0.0.1:9090/api/v1/{path}?{urlencode(parameters)}")
        return json.loads(pool.attempt(f"busybox wget -qO- {url}").stdout or "{}").get("data")

    def values(query):
        text = query.replace("$__rate_interval", "5m").replace("$node", "127.0.0.1:9100")
        return [float(each["value"][1]) for each in (ask("query", query=text) or {"result": []})["result"]]

    dashboard = json.loads((CHECKOUT / "monitoring/dashboard.json").read_text())
    queries = {target["expr"]: panel["title"] for panel in dashboard["panels"] for target in panel["targets"]}
    moving = {"Jobs' traffic", "Received, by owner", "Sent, by owner", "Traffic by class", "Busiest jobs"}
    moving |= {"Nodes", "Running jobs", "Jobs held back by a rate limit", "Packets refused by egress rules"}
    assert moving <= set(queries.values())

    def lacking():
        return [q for q, title in queries.items() if not (any if title in moving else len)(values(q))]

    scrape = {"job_name": "node", "scrape_interval": "1s", "static_configs": [{"targets": ["127.0.0.1:9100"]}]}
    textfile = f"--collector.disable-defaults --collector.textfile --collector.textfile.directory={METRICS}"
    server = f"--config.file={debian.LENT}/config --storage.tsdb.path={debian.LENT}/data"
    (tmp_path / "config").write_text(json.dumps({"scrape_configs": [scrape]}))
    for name in ("prometheus", "prometheus-node-exporter"):
        (tmp_path / name).hardlink_to(programs / name)
    with (
        debian.lent(pool, tmp_path),
        pool.changed(f"mkdir -p {METRICS}", f"mv {METRICS} {METRICS}.old; rm -r {METRICS}.old"),
        pool.configured("DOCKER_NET_EGRESS = deny 10.20.0.2"),
        pool.background(f"{debian.LENT}/prometheus-node-exporter --web.listen-address=127.0.0.1:9100 {textfile}"),
        pool.background(f"{debian.LENT}/prometheus --web.listen-address=127.0.0.1:9090 {server}"),
    ):
        work = get(MB) + put(MB) + fails("busybox nc 10.20.0.2 5001")
        pool.submit(f"for round in $(seq 300); do {work} done\n{PAUSE}", request_bandwidth=10)
        try:
            pool.wait("data for all queries", lambda: not lacking())
        finally:
            print(*lacking(), sep="\n")
        for name in set(re.findall(r"condor_docker_net_\w+", RULES.read_text())):
            assert values(name), name
        (variable,) = (each["query"] for each in dashboard["templating"]["list"] if each["type"] == "query")
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable).groups()
        assert ask(f"label/{label}/values", **{"match[]": metric}) == ["127.0.0.1:9100"]
        pool.empty()
