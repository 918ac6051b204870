"""Reading Grid Engine's description of a job."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from condor_docker_net import paths
from condor_docker_net.docker import proxy
from condor_docker_net.errors import BadRequest, Error
from condor_docker_net.schedulers.gridengine import job, scheduler
from condor_docker_net.settings import ads, knobs

CONFIG = b"job_id=19\nja_task_id=0\njob_owner=alice\nqueue=all.q\nhost=a\nhost_slots=4\nsubmission_time=7\n"


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *(("INFINITY", None), ("", None), ("90", 90), ("1:2:3", 3723), ("00:00:02", 2), ("1::", 3600)),
        *(("500M", 500 << 20), ("500m", 5e8), ("1.5G", 3 << 29), ("524288000.000000", 500 << 20)),
    ],
)
def test_limits_are_read_as_grid_engine_writes_them(text, value):
    assert job.quantity(text) == value


def test_a_limit_is_for_each_slot_unless_it_is_consumed_by_the_job():
    limits = b"h_vmem=1G\nh_vmem_is_consumable_job=1\nh_rss=1G\nh_cpu=INFINITY\n"
    task = job.Task(CONFIG + limits, "")
    assert [task.limit(name) for name in ("h_vmem", "h_rss", "h_cpu")] == [1 << 30, 4 << 30, None]


def test_each_task_of_a_parallel_job_has_an_id_of_its_own():
    assert [job.Task(CONFIG + b"pe_slots=%d" % count, "").spans_hosts for count in (4, 5)] == [False, True]
    ids = [job.Task(CONFIG, name).job("default", 1).global_id for name in ("", "1.a", "2.a")]
    assert ids == ["default#19.0#7", "default/1.a#19.0#7", "default/2.a#19.0#7"]


@pytest.mark.parametrize("line", [b"job_owner=bob", b"job_owner bob", b" =job_owner=bob"])
def test_a_second_value_in_any_form_that_the_shepherd_reads_is_refused(line):
    with pytest.raises(BadRequest, match="begins with job_owner"):
        job.Task(CONFIG + b"job_arg0=x\n" + line + b"\n", "").job("default", 1)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\n\0"), max_size=50))
def test_any_name_stays_one_string_in_the_ad(name):
    task = job.Task(CONFIG + f"job_name={name}\n".encode(), "")
    values = task.attributes(task.job("default", 1), {name: job.Request(name, name)})
    assert ads.evaluate("strcat(TARGET.Owner, TARGET.JobName)", ads.of({}), ads.of(values)) == f"alice{name}"


def test_requests_are_read_although_the_rest_is_no_valid_xml():
    entries = (("bandwidth", 4, "40M", 41943040), ("arch", 9, "a&amp;\1b", 0), ("exclusive", 5, "true", 1))
    form = (
        "<CE_name>{}</CE_name><CE_valtype>{}</CE_valtype><CE_stringval>{}</CE_stringval><CE_doubleval>{}</CE_doubleval>"
    )
    listed = "".join(f"<element>{form.format(*entry)}</element>\n" for entry in entries)
    found = job.parse_requests(f"<JB_job_number>1<&\1<JB_hard_resource_list>{listed}</JB_hard_resource_list>")
    assert {name: each.value for name, each in found.items()} == {
        "bandwidth": 41943040,
        "arch": "a&b",
        "exclusive": True,
    }
    with pytest.raises(Error, match="does not know the job"):
        job.parse_requests("<unknown_jobs/>")


@pytest.mark.parametrize(
    "typed", [("100M", 104857600.0), ("100m", 1e8), ("0.1G", 1.07e8), ("100", 100.0), ("100000000", 1e8)]
)
def test_bandwidth_means_the_same_however_it_is_typed(typed):
    assert job.megabits(job.Request(*typed)) == 100


def test_a_container_keeps_its_own_groups_and_choice_of_init():
    config = {"HostConfig": {"GroupAdd": ["audio"], "Init": False}}
    proxy.mark_container(config, "65400", "init")
    assert config == {"HostConfig": {"GroupAdd": ["audio", "65400"], "Init": False}}


def test_knobs_are_read_from_files_as_editors_save_them_and_an_error_names_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "CONFIG_DIR", tmp_path)
    (tmp_path / "10-windows.conf").write_bytes(b"\xef\xbb\xbfDOCKER_NET_QUOTA = 5 MB\r\nRATE = 1\r\n")
    (tmp_path / "20-latin").write_bytes(b"# gr\xf6\xdfer\nDOCKER_NET_BANDWIDTH = $(RATE)0\nDOCKER_NET_CONTAINERS=false")
    (tmp_path / "20-latin~").write_text("DOCKER_NET_BANDWIDTH = 99\n")
    settings, errors = knobs.read(scheduler.configuration().site)
    found = (settings.quota, settings.bandwidth, settings.containers, settings.default_mode)
    assert ([knob.constant for knob in found], errors) == ([5 * 10**6, 10, False, "node"], [])
    (tmp_path / "30-bad").write_text("\nwhat is this\n")
    with pytest.raises(Error, match=f"Line 2 .* {tmp_path}/30-bad"):
        scheduler.configuration()
