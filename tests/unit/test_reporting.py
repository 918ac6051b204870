"""The tables of condor_qacct and top, on ledgers made for the purpose."""

import csv
import io
import json
import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console
from test_dates import NOW, at, central_european_time  # noqa: F401

from condor_docker_net.accounting import gridengine, reports
from condor_docker_net.accounting.accounts import Accounts
from condor_docker_net.cli import qacct, runs, top_screen, watch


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
