"""How records and live totals get from nodes to an access point, with a pretended collector and schedd."""

import json
import shutil
from types import SimpleNamespace

import classad2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from condor_docker_net.access_point import job_ads, node_records
from condor_docker_net.access_point.exchange import Exchange, Terms
from condor_docker_net.access_point.throttle_desk import Desk
from condor_docker_net.accounting import offers, reports
from condor_docker_net.accounting.accounts import Accounts
from condor_docker_net.accounting.ledger import Ledger
from condor_docker_net.accounting.offers import Bookmark, Offerer
from condor_docker_net.errors import Error
from condor_docker_net.schedulers.htcondor import collector, job_filters, pool_ads
from condor_docker_net.schedulers.htcondor.route import Route
from condor_docker_net.settings.config import Config
from condor_docker_net.values import Job, Record, Usage


def matches(constraint, ad):
    return classad2.ExprTree(constraint).eval(classad2.ClassAd(ad)) is True


class Courier:
    """Evaluates constraints with HTCondor's own library, on a queue of dicts."""

    def __init__(self, *jobs):
        self.jobs, self.edits, self.ads, self.before_edit = list(jobs), [], {}, lambda: None

    def ask(self, errand, *arguments):
        return getattr(self, f"_{errand}")(*json.loads(json.dumps(arguments)))

    def _jobs(self, constraint, names):
        return [{name: job[name] for name in names if name in job} for job in self.jobs if matches(constraint, job)]

    def _edit(self, edits):
        self.before_edit()
        self.edits += edits
        by_id = {"{ClusterId}.{ProcId}".format(**job): job for job in self.jobs}
        for which, name, text in edits:
            for job in [by_id[which]] if which in by_id else [job for job in self.jobs if matches(which, job)]:
                job.pop(name, None) if text == "undefined" else job.update({name: classad2.ExprTree(text).eval()})

    def _survey(self):
        return len(self.jobs)

    def _ads(self, kind, constraint, names):
        return self.ads.get(kind, [])

    def _advertise(self, ad):
        self.ads[ad["MyType"]] = [ad | {"AuthenticatedIdentity": "ap@pool"}]


def record(cluster, run=1, schedd="ap", host="n1"):
    job = Job(f"{schedd}#{cluster}.0#1", cluster, 0, run, "alice", slot=f"slot1@{host}")
    usage = Usage(network_in=1000 * run, write_bytes=2048)
    return Record(f"{host}-{cluster}-{run}", job, 0, 100, 200, "nat", None, usage, series=[[0] * 6, [9] * 6])


def queued(cluster, **values):
    ad = {"ClusterId": cluster, "ProcId": 0, "GlobalJobId": f"ap#{cluster}.0#1", "JobStatus": 2, "JobUniverse": 5}
    return ad | {"JobCurrentStartDate": 100, "NumShadowStarts": 1, "RemoteHost": "slot1@n1"} | values


def row(cluster, **values):
    names = {"DockerNetJob": f"{cluster}.0", "ClusterId": cluster, "ProcId": 0, "GlobalJobId": f"ap#{cluster}.0#1"}
    return names | {"Slot": "slot1@n1", "DockerNetRun": 1, "DockerNetRunStart": 100, "Editable": True} | values


def shadows_ad(cluster, run=1, host="n1"):
    return reports.checked(reports.AD, reports.of_record(record(cluster, run, host=host)).run | {"NetworkIn": 1})


@pytest.fixture
def accounts(tmp_path):
    (ledger := Accounts(tmp_path / "ap")).add([])
    return ledger


def deliver(offerer, ledger, accounts, bookmark=None, courier=None, machine="n1"):
    offer = offerer.offer(ledger, bookmark or node_records.bookmarks(accounts).get(machine, Bookmark()))
    if offer:
        arrived = pool_ads.offer(pool_ads.of_node(machine, [], {"ap": offer}, {}), "ap")
        node_records.take({machine: arrived}, "ap", accounts, courier or Courier(), since=0)
    return offer


def totals(accounts, *clusters):
    return [[run.get("NetworkIn") for run in runs] for runs in accounts.runs_of(map(queued, clusters))]


@settings(max_examples=40)
@given(
    st.lists(
        st.sampled_from(["end", "end", "other", "deliver", "stale", "save", "restore ap", "restore node"]), max_size=25
    )
)
def test_each_record_arrives_once_whichever_ledger_is_restored(tmp_path_factory, steps):
    folder = tmp_path_factory.mktemp("ledgers")
    ledger, accounts, offerer, heard = Ledger(folder / "node"), Accounts(folder / "ap"), Offerer("ap#"), Bookmark()
    ledger.write([], 0)
    accounts.add([])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(offers, "_OLDEST_BYTES", 400)
        patch.setattr(offers, "_NEWEST_BYTES", 1)
        for cluster, step in enumerate(["save", *steps]):
            if step in ("end", "other"):
                ledger.write([record(cluster, schedd="ap" if step == "end" else "ap2")], 0)
            elif step in ("deliver", "stale"):
                deliver(offerer, ledger, accounts, heard)
                heard = node_records.bookmarks(accounts).get("n1", Bookmark()) if step == "deliver" else heard
            elif step == "save":
                for name in ("node", "ap"):
                    shutil.copy(folder / name, folder / f"saved {name}")
            else:
                name = step.split()[1]
                shutil.copy(folder / f"saved {name}", folder / name)
        rounds = 0
        while deliver(offerer, ledger, accounts):
            assert (rounds := rounds + 1) < 30
    clusters = [one.job.cluster for one in ledger.ended() if one.job.global_id.startswith("ap#")]
    assert totals(accounts, *clusters) == [[1000]] * len(clusters)


def test_a_backlog_does_not_delay_the_newest_record(tmp_path, accounts):
    (ledger := Ledger(tmp_path / "node")).write(map(record, range(1000)), 0)
    deliver(Offerer("ap#"), ledger, accounts)
    assert totals(accounts, 0, 500, 999) == [[1000], [], [1000]]


def test_a_record_counts_only_from_the_node_that_had_the_run(tmp_path, accounts):
    ledger, offerer = Ledger(tmp_path / "node"), Offerer("ap#")
    ledger.write([record(1), record(2, host="n2"), record(3), record(4, run=2), record(5)], 0)
    accounts.add([shadows_ad(1, host="n2")])
    courier = Courier(queued(3, RemoteHost="slot1@n2"), queued(4), queued(5))
    deliver(offerer, ledger, accounts, courier=courier)
    assert totals(accounts, 1, 2, 3, 4, 5) == [[1], [], [], [], [1000]]
    assert node_records.bookmarks(accounts)["n1"].number == 2  # the doubtful ones are offered again
    accounts.add([shadows_ad(3, host="n2"), shadows_ad(4, run=2)])
    deliver(offerer, ledger, accounts, courier=courier)
    assert totals(accounts, 3, 4) == [[1], [2000]] and not deliver(offerer, ledger, accounts)


def test_an_ad_counts_only_with_its_nodes_identity(accounts, tmp_path):
    courier = Courier(queued(1), queued(2, RemoteHost="slot1@n2"))
    exchange = Exchange(Terms("ap", 15, 50, 900), courier, accounts, lambda: 0, Desk(tmp_path / "throttles", tmp_path))
    by_n1 = {"AuthenticatedIdentity": "n1@pool"}
    courier.ads["Machine"] = [{"Machine": "n1"} | by_n1, {"Machine": "n2", "AuthenticatedIdentity": "n2@pool"}]
    rows = [row(1, NetworkIn=5), row(2, NetworkIn=6), row(2, NetworkIn=7, Slot="slot1@n2")]
    courier.ads[pool_ads.NODE] = [pool_ads.of_node(name, rows, {}, {}) | by_n1 for name in ("n1", "n2")]
    exchange.round()
    assert [job.get("NetworkIn") for job in courier.jobs] == [5, None]
    assert "'n2' is ignored: n1@pool sent it" in exchange.warnings["hearing the nodes"]
    (ours,) = courier.ads[pool_ads.ACCESS_POINT]
    assert [pool_ads.access_point(ours, name).follows for name in ("n1", "n2")] == [True, False]

    def refuse():
        raise Error("not in QUEUE_SUPER_USERS")

    courier._survey = refuse
    exchange._done.clear()
    exchange.round()
    assert not pool_ads.access_point(courier.ads[pool_ads.ACCESS_POINT][0], "n1").follows


@given(st.sets(st.tuples(st.integers(1, 5), st.integers(0, 5)), min_size=1))
def test_a_constraint_matches_exactly_its_jobs(jobs):
    constraint, everyone = job_filters.among(jobs), [(cluster, proc) for cluster in range(7) for proc in range(7)]
    assert {job for job in everyone if matches(constraint, {"ClusterId": job[0], "ProcId": job[1]})} == jobs


def editor(courier, accounts=None, rate=50, queue=0):
    made = job_ads.Editor(courier, accounts, rate)
    made.queued = queue
    made.earn(0)
    return made


def test_a_sample_replaces_an_earlier_runs_totals_but_never_lowers_its_own():
    earlier = {"NetworkIn": 900, "NetworkPacketsIn": 9, "DockerNetState": "final", "DockerNetRunStart": 50}
    courier = Courier(job := queued(1, NumShadowStarts=2, DockerNetRun=1, **earlier))
    follow = editor(courier).follow
    follow([row(1, DockerNetRun=2, NetworkIn=70)])
    assert (job["NetworkIn"], job["DockerNetState"], job["DockerNetRun"]) == (70, "running", 2)
    assert "NetworkPacketsIn" not in job
    follow([row(1, DockerNetRun=2, NetworkIn=60)])
    follow([row(1, NetworkIn=950, DockerNetRunStart=50)])
    assert job["NetworkIn"] == 70


def test_a_run_first_seen_while_its_input_arrives_gets_its_mode_and_address_later():
    courier = Courier(job := queued(1))
    follow = editor(courier).follow
    follow([row(1, NetworkStagedIn=500)])
    assert (job["DockerNetRunStart"], job.get("NetworkMode")) == (100, None)
    follow([row(1, NetworkStagedIn=900, NetworkIn=7, NetworkMode="nat", NetworkAddress="198.18.0.3")])
    assert (job["NetworkIn"], job["NetworkMode"], job["NetworkAddress"]) == (7, "nat", "198.18.0.3")
    courier.edits.clear()
    follow([row(1, NetworkStagedIn=900, NetworkIn=8, NetworkMode="nat", NetworkAddress="198.18.0.3")])
    assert [name for _, name, _ in courier.edits] == ["NetworkIn"]


@pytest.mark.parametrize("change", [{"DockerNetState": "final"}, {"JobCurrentStartDate": 300}, {"JobStatus": 5}])
def test_a_sample_on_its_way_misses_a_run_that_has_just_ended(change):
    courier = Courier(job := queued(1, NetworkIn=1, DockerNetRunStart=100))
    courier.before_edit = lambda: job.update(change, NetworkIn=99)
    editor(courier).follow([row(1, NetworkIn=5)])
    assert courier.edits and job["NetworkIn"] == 99


def test_within_the_budget_the_busiest_stay_current_and_all_get_a_turn():
    courier = Courier(*(queued(cluster, DockerNetRunStart=100) for cluster in range(400)))
    made, turns = editor(courier, rate=20, queue=20_000), []
    for turn in range(1, 13):
        made.follow([row(cluster, NetworkIn=turn, NetworkRate=cluster) for cluster in range(400)])
        made.earn(10 * turn)
        turns.append([job.get("NetworkIn", 0) for job in courier.jobs])
    assert len(courier.edits) <= 20 * (20 + 110) + 10
    assert min(turns[-1][300:]) >= 9 and sum(map(bool, turns[-1][:300])) > 60
    for turn in range(13, 40):
        made.follow([row(cluster, NetworkIn=12, NetworkRate=0) for cluster in range(400)])
        made.earn(10 * turn)
    assert {job.get("NetworkIn") for job in courier.jobs} == {12}


def test_a_queued_job_gets_its_last_runs_record_once(accounts):
    over = {"JobStatus": 5, "LastRemoteHost": "slot1@n1", "NumShadowStarts": 2, "CumulativeNetworkIn": 1003}
    courier = Courier(job := queued(1, NetworkIn=3, NetworkOut=7, **over), waiting := queued(2, **over))
    accounts.add(map(reports.of_record, [record(1), record(1, run=2), record(2)]))
    editor(courier, accounts).settle()
    assert (job["NetworkIn"], job["CumulativeNetworkIn"], job["BlockWriteKbytes"]) == (2000, 3000, 2)
    assert job["DockerNetState"] == "final" and "NetworkOut" not in job and "NetworkIn" not in waiting
    courier.edits.clear()
    editor(courier, accounts).settle()
    assert not courier.edits


@pytest.mark.parametrize("is_over", [False, True])
def test_a_runs_start_is_written_after_its_totals_and_its_number(accounts, is_over):
    earlier = {"NetworkIn": 900, "DockerNetRun": 1, "DockerNetRunStart": 50}
    courier = Courier(queued(1, NumShadowStarts=2, JobStatus=5 if is_over else 2, **earlier))
    if is_over:
        accounts.add([reports.of_record(record(1, run=2))])
        editor(courier, accounts).settle()
    else:
        editor(courier).follow([row(1, DockerNetRun=2, NetworkIn=70)])
    names = [name for _, name, _ in courier.edits]
    assert names.index("NetworkIn") < names.index("DockerNetRun") < names.index("DockerNetRunStart")


def test_totals_take_one_route_at_a_time():
    route = Route(SimpleNamespace(config=Config()))
    start = route._began
    assert route.is_collector("ap", start, start + 299) and not route.is_collector("ap", start, start + 301)
    route.hear("ap", pool_ads.AccessPoint(Bookmark(), True, 900), start + 1000)
    assert route.is_collector("ap", start, start + 1299) and not route.is_collector("ap", start, start + 1301)
    assert not route.has_arrived("ap", start, start + 300 + 900) and route.has_arrived("ap", start, start + 1300)
    quick = Config({"STARTER_UPDATE_INTERVAL": "10", "SHADOW_QUEUE_UPDATE_INTERVAL": "10"})
    assert not Route(SimpleNamespace(config=quick)).is_collector("ap", start, start)


@pytest.mark.parametrize(
    ("knob", "name"), [("", "ap.example.org"), ("ap", "ap.example.org"), ("s2", "s2@ap.example.org"), ("a@b", "a@b")]
)
def test_the_schedds_name(knob, name):
    assert (
        Config(effective={"FULL_HOSTNAME": "ap.example.org", "HOSTNAME": "ap", "SCHEDD_NAME": knob}).schedd_name == name
    )


def test_a_node_hears_more_access_points_than_one_small_query_returns(monkeypatch):
    ads = [{"Name": f"ap{number}"} for number in range(20)]

    def query(kind, constraint, names, limit):
        assert limit < 10  # or the collector forks
        return [ad for ad in ads if matches(constraint, ad)][:limit]

    monkeypatch.setattr(collector, "query", query)
    assert collector.query_few(pool_ads.ACCESS_POINT, "true", []) == ads
