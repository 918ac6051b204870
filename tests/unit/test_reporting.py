"""condor_qacct, dates, top's table and whois, on ledgers made for the purpose."""

import csv
import io
import json
import re
import sys
import time
from datetime import UTC, datetime
from ipaddress import ip_address
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from condor_docker_net import paths
from condor_docker_net.accounting import gridengine, reports, whois
from condor_docker_net.accounting.accounts import Accounts
from condor_docker_net.accounting.connections import Connection, Log, Question
from condor_docker_net.accounting.ledger import Ledger
from condor_docker_net.cli import dates, qacct, runs, top_screen, watch
from condor_docker_net.network import conntrack, netlink
from condor_docker_net.settings import parsers as amounts
from condor_docker_net.values import Job, Record

NOW = datetime(2027, 1, 15, 12, 30, 45)


@pytest.fixture(autouse=True)
def central_european_time():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


def at(text):
    return datetime.fromisoformat(text).timestamp()


def ad(cluster, ended, **values):
    run = {"GlobalJobId": f"ap#{cluster}.0#1", "ClusterId": cluster, "ProcId": 0, "DockerNetRun": 1, "Owner": "alice"}
    run |= {"JobCurrentStartDate": at(ended) - 7200, "CompletionDate": at(ended), "DockerNetState": "final"}
    return reports.checked(reports.AD, run | {"NetworkIn": 10**cluster, "BlkioWriteBytes": 0} | values)


@pytest.fixture
def ask(tmp_path, monkeypatch, capsys):
    Accounts(tmp_path / "ledger").add(
        [
            ad(1, "2026-02-28 23:59:59", JobBatchName="2024", AcctGroup="Physics", RemoteHost="slot1@n1.example.org"),
            ad(2, "2026-03-01 00:00:00", JobBatchName="fit[1]", AcctGroup="physics.cms", RemoteHost="slot1@n10"),
            ad(3, "2026-03-31 23:59:59", JobBatchName="\x1b[2J\n=cmd()", Owner="bob", NetworkIn_site=600),
            ad(4, "2026-04-01 00:00:00", JobBatchName="fit1", NetworkIn=None, AcctGroup="physics2"),
        ]
    )

    def run(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["condor_qacct", "-f", str(tmp_path / "ledger"), *words])
        try:
            assert qacct.main() == status
        except SystemExit as exit:
            assert exit.code == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in words else out

    return run


@pytest.mark.parametrize(
    ("options", "clusters"),
    [
        ("-j", [1, 2, 3, 4]),
        ("-j 2", [2]),
        ("-j 2.0", [2]),
        ("-j 2.*", [2]),
        ("-j ap#2.0#1", [2]),
        ("-j 2024", [1]),
        ("-j fit*", [2, 4]),
        ("-j fit[1]", [2, 4]),
        ("-j -o bob", [3]),
        ("-j --run 2", []),
        ("-j -g PHYSICS", [1, 2]),
        ("-j -g physics.cms", [2]),
        ("-j -h n1", [1]),
        ("-j -h n1*", [1, 2]),
        ("-j -b 2026-03 -e 2026-03", [2, 3]),
        ("-j -e 2026-03-31", [1, 2, 3]),
        ("-j -e 202603010000", [1]),
        ("-j -b 2026-02-28 -d 1", [1]),
        ("-j -e 2026-04-01 -d 2", [3, 4]),
    ],
)
def test_options_choose_runs(ask, options, clusters):
    assert [run["ClusterId"] for run in ask(*options.split(), "--json")] == clusters


@pytest.mark.parametrize("job", ["5", "2.1", "other#2.0#1", "' OR 1 --", "%", "9" * 40, "\udcff"])
def test_an_unknown_job_exits_1(ask, job):
    assert "not found" in ask("-j", job, status=1)


@pytest.mark.parametrize("options", ["-b 01/02/2026", "-d -1", "-b today -e yesterday", "--plot a.png", "--json --csv"])
def test_usage_errors_exit_2(ask, options):
    assert "condor_qacct: error" in ask(*options.split(), status=2)


def test_sums_leave_unknown_figures_unknown_and_say_so(ask):
    sums = ask("-g", "--json")
    assert [(row["AcctGroup"], row["NetworkIn"], row["PartialRuns"]) for row in sums] == [
        (None, 1000, 0),
        ("Physics", 10, 0),
        ("physics.cms", 100, 0),
        ("physics2", None, 1),
    ]
    assert "0+08:00:00" in ask() and "1.1 kB" in ask() and "not final for 1 of" in ask()
    assert ask("-o", "nobody") == "no runs match\n"


def test_cpu_time_includes_adopted_work(ask, tmp_path):
    report = ad(5, "2026-05-01", RemoteUserCpu=60, RemoteSysCpu=1, AdoptedCpuSeconds=3600)
    Accounts(tmp_path / "ledger").add([report])
    assert "0+01:01:01" in ask() and "3661s" in ask("-j", "5") and ":3661.000000:" in gridengine.line(report.run)


def test_absurd_figures_do_not_break_the_sums(ask, tmp_path):
    Accounts(tmp_path / "ledger").add(ad(number, "2026-05-01", NetworkIn=2**62 - 1) for number in (5, 6, 7))
    assert [row["NetworkIn"] for row in ask("-o", "--json")] == [pytest.approx(3 * 2**62), 1000]


def test_absurd_figures_do_not_make_whole_runs_partial(ask, tmp_path):
    Accounts(tmp_path / "ledger").add(ad(number, "2026-05-01", NetworkIn=2**62 - 1) for number in (5, 6, 7))
    assert [(row["Runs"], row["PartialRuns"]) for row in ask("-o", "--json")] == [(6, 1), (1, 0)]


def test_a_name_stays_text_in_a_terminal_and_classes_add_up(ask):
    lines = [line.split() for line in ask("-j", "3").splitlines()]
    assert ["jobname", "?[2J?=cmd()"] in lines and ["site", "600"] in lines and ["outside", "400"] in lines
    table = list(csv.DictReader(io.StringIO(ask("-j", "--csv"))))
    assert [row["NetworkIn_site"] for row in table] == ["", "", "600", ""]
    assert (table[0]["Ended"], table[3]["NetworkIn"]) == ("2026-02-28 23:59:59", "")


def test_a_plot_needs_one_job_its_series_and_matplotlib(ask, tmp_path, monkeypatch):
    assert "several match" in ask("-j", "fit*", "--plot", "a.png", status=1)
    assert "none has come here yet" in ask("-j", "1", "--plot", "a.png", status=1)
    Accounts(tmp_path / "ledger").add([reports.Report(reports.NODE, ad(1, "2026-03-01").run, "r", [[0] * 6, [1] * 6])])
    assert ".png, .svg or .pdf" in ask("-j", "1", "--plot", "a.doc", status=1)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "condor_docker_net[plot]" in ask("-j", "1", "--plot", "a.png", status=1)


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "No such file"), (b"a,b\n", "neither a ledger"), (b"", "neither")]
)
def test_a_file_that_is_no_ledger_is_named(ask, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "other").write_bytes(content)
    assert cause in ask("-f", str(tmp_path / "other"), status=1)


NAMES = st.text(st.sampled_from(':\n\r\t\x85\u2028 =+-@;",#aé'), max_size=8)


@given(NAMES)
def test_no_cell_begins_like_a_formula(name):
    assert not any(part.lstrip(' "').startswith(tuple("=+-@\t\r")) for part in runs.cell(name).split(";"))


@given(NAMES)
def test_no_name_shifts_a_field_of_accounting_5(name):
    texts = dict.fromkeys(("JobBatchName", "AcctGroup", "Owner", "RemoteHost", "GlobalJobId"), name)
    (line,) = gridengine.line(ad(1, "2026-03-01", **texts).run).splitlines()
    fields = line.split(":")
    assert len(fields) == 45 and all(fields) and fields[5] == "1" and not line.startswith("#")


@pytest.mark.parametrize(
    ("texts", "begin", "end"),
    [
        (["2026-03-29", "29 March 2026", "Mar 29, 2026", "29.03.2026", "3/29/2026"], "2026-03-29", "2026-03-30"),
        (["20260329", "2026/3/29", "29/03/2026", " '29th mar' "], "2026-03-29", "2026-03-30"),
        (["01.02.2026", "2026-02-01"], "2026-02-01", "2026-02-02"),
        (["2026-12", "December", "dec 2026", "last month", "202612", "12/2026"], "2026-12-01", "2027-01-01"),
        (["2026", "Last Year"], "2026-01-01", "2027-01-01"),
        (["yesterday"], "2027-01-14", "2027-01-15"),
        (["last week"], "2027-01-04", "2027-01-11"),
        (["9:05", "9:05am", "today 09:05", "01150905", "2701150905"], "2027-01-15 09:05", "2027-01-15 09:06"),
        (["202701150905", "2027-01-15T08:05Z", "2027-01-15 10:05 UTC+2"], "2027-01-15 09:05", "2027-01-15 09:06"),
        (["2 hours ago", "2h", "120 min ago", "1800005445", "@1800005445"], "2027-01-15 10:30:45", None),
        (
            ["Fri Jan 15 10:30:45 CET 2027", "[15/Jan/2027:09:30:45 +0000]", "Jan 15 10:30:45"],
            "2027-01-15 10:30:45",
            None,
        ),
        (["202701151030.45", "2027-01-15T10:30:45.123+01:00", "01/15/27 10:30:45"], "2027-01-15 10:30:45", None),
    ],
)
def test_dates_as_people_type_them(texts, begin, end):
    for text in texts:
        span = dates.parse(text, NOW)
        assert (span.begin, span.end) == (at(begin), at(end) if end else at(begin) + 1), text


@pytest.mark.parametrize(
    ("text", "cause"),
    [("01/02/2026", "day first"), ("2026-03-01 10:00 PST", "offset"), ("2026-02-30", "try"), ("", "try"), ("7", "try")],
)
def test_a_date_that_could_be_misread_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        dates.parse(text, NOW)


@given(st.text(st.sampled_from("0123456789-/.: +@TZapmjunhd"), max_size=22))
def test_any_text_is_a_span_or_an_explained_refusal(text):
    try:
        span = dates.parse(text, NOW)
    except ValueError as error:
        assert repr(text.strip()) in str(error) or repr(text) in str(error) or "write it" in str(error)
    else:
        assert span.begin < span.end and dates.shown(span.begin)


@given(st.integers(0, 10**8))
def test_seconds_since_1970_are_not_taken_for_a_grid_engine_date(age):
    seconds = int(NOW.replace(tzinfo=UTC).timestamp()) - age
    assert dates.parse(str(seconds), NOW).begin == seconds


def test_retention_and_counts_as_people_type_them():
    texts = "90", "90d", '"90 Days"', "2 weeks", "18 months", "1.5y", "1,000 days"
    assert [amounts.retention(text) / 86400 for text in texts] == [90, 90, 90, 14, 558, 549, 1000]
    assert amounts.retention("Forever") is None
    assert [amounts.count(text) for text in ("0", "off", "2M", "1,500,000", "50 k")] == [0, 0, 2e6, 1.5e6, 5e4]
    for parse, text in ((amounts.retention, "6m"), (amounts.retention, "90s"), (amounts.retention, "1.000")):
        with pytest.raises(ValueError, match="expected"):
            parse(text)


@pytest.mark.parametrize("width", [60, 80, 160])
def test_top_fits_the_screen_with_the_busiest_job_first(width):
    watcher = watch.Watcher("")
    for second, rate in enumerate((0, 5 * 10**8, 10**9)):
        figures = {"DockerNetSampleTime": 100 + 2 * second, "BlkioWriteBytes": second * 10**7, "NetworkOutRate": 0}
        quiet = [{"DockerNetJob": f"{n}.0", "Slot": f"slot{n}@n1", "Owner": "[bold]\x1b"} for n in range(30)]
        watcher.take([*quiet, {"DockerNetJob": "99.0", "Slot": "slot1@n2", "NetworkInRate": rate} | figures], [])
    console = Console(width=width, file=io.StringIO())
    console.print(top_screen.screen(watcher, "rate", width, 12))
    lines = console.file.getvalue().splitlines()
    assert len(lines) == 12 and "…" not in "".join(lines) and "22 more rows" in lines[-1]
    assert lines[2].startswith("99.0") and "1.0 GB" in lines[2] and "▁▅█" in lines[2] and "[bold]?" in lines[3]
    assert ("5.0 MB" in lines[2]) == (width == 160)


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


@pytest.mark.parametrize(
    ("text", "begin", "end"),
    [
        *(
            (text, "2027-01-15 01:00", "2027-01-15 02:00")
            for text in ("01:00-02:00", "1:00 - 2:00", "1am-2am", "1-2am")
        ),
        *(
            (text, "2027-01-15 01:00", "2027-01-15 02:00")
            for text in ("01:00\u201302:00", "01:00 to 02:00", "01:00-02")
        ),
        ("01:00:00-02:00:00", "2027-01-15 01:00", "2027-01-15 02:00"),
        ("01:00-02:00 UTC", "2027-01-15 02:00", "2027-01-15 03:00"),
        ("23:00-01:00", "2027-01-14 23:00", "2027-01-15 01:00"),
        ("yesterday 01:00-02:00", "2027-01-14 01:00", "2027-01-14 02:00"),
        ("2026-03-01 13:00-14:00", "2026-03-01 13:00", "2026-03-01 14:00"),
        ("2026-03-01 01:00 to 02:00", "2026-03-01 01:00", "2026-03-01 02:00"),
        ("2026-03-01 23:00..2026-03-02 01:00", "2026-03-01 23:00", "2026-03-02 01:00"),
        ("2026-03-01 to 2026-03-02", "2026-03-01 00:00", "2026-03-03 00:00"),
        # These are one minute or second, at an offset from UTC.
        ("2026-03-01T01:00-02:00", "2026-03-01 04:00", "2026-03-01 04:01"),
        ("2026-03-01 01:00 -02:00", "2026-03-01 04:00", "2026-03-01 04:01"),
        ("2026-03-01 01:00:00-02:00", "2026-03-01 04:00", "2026-03-01 04:00:01"),
        ("2026-03-01 14:30-05:00", "2026-03-01 20:30", "2026-03-01 20:31"),
    ],
)
def test_two_times_are_a_range_and_an_offset_is_not(text, begin, end):
    span = dates.parse(text, NOW)
    assert (span.begin, span.end) == (at(begin), at(end))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("2026-03-01 01:00-02:00", "a range or"),
        ("2026-03-02 to 2026-03-01", "ends before"),
        ("01:00-25:00", "not a time"),
    ],
)
def test_a_doubtful_range_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        dates.parse(text, NOW)


@pytest.mark.parametrize(
    ("text", "begin"),
    [
        ("22:01:38-23:01:38", "2026-12-31 22:01:38"),
        ("11pm", "2026-12-31 23:00"),
        ("23:01-00:01", "2026-12-31 23:01"),
        ("00:03", "2027-01-01 00:03"),
        ("today 23:00", "2027-01-01 23:00"),
        ("2027-01-01 23:00", "2027-01-01 23:00"),
        ("1 hour ago", "2026-12-31 23:01:38"),
    ],
)
def test_a_complaint_read_after_midnight_is_about_the_evening_before(text, begin):
    assert dates.parse_past(text, datetime(2027, 1, 1, 0, 1, 38)).begin == at(begin)


def test_sums_by_any_keys_end_with_a_total(ask):
    def rows(*options, names):
        return [tuple(row[name] for name in (*names, "NetworkIn", "Total")) for row in ask(*options, "--json")]

    assert rows("--by", "Month, owners", names=("Month", "Owner")) == [
        ("2026-02", "alice", 10, False),
        ("2026-03", "alice", 100, False),
        ("2026-03", "bob", 1000, False),
        ("2026-04", "alice", None, False),
        (None, None, 1110, True),
    ]
    assert rows("--by", "day", "-o", "bob", names=["Day"]) == [("2026-03-31", 1000, False), (None, 1000, True)]
    by_class = [("outside", 510, False), ("site", 600, False), (None, 1110, True)]
    assert rows("--by", "class", names=["Class"]) == by_class
    outside = rows(
        "--by", "group", "--by", "month", "--class", "Outside", "-e", "2026-03", names=("AcctGroup", "Month")
    )
    assert outside == [
        (None, "2026-03", 400, False),
        ("Physics", "2026-02", 10, False),
        ("physics.cms", "2026-03", 100, False),
        (None, None, 510, True),
    ]
    last = list(csv.DictReader(io.StringIO(ask("--by", "host,class", "--csv"))))[-1]
    assert (last["Machine"], last["Class"], last["Runs"], last["NetworkIn"]) == ("TOTAL", "", "4", "1110")
    text = ask("--by", "class")
    assert re.search(r"^TOTAL +4 .* 1.1 kB", text, re.M) and "for 1 of these runs" in text
    assert "expected any of" in ask("--by", "colour", status=2) and "-j" in ask("-j", "--by", "day", status=2)
    assert "traffic class wan" in ask("--class", "wan", status=1)
