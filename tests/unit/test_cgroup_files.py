import os
from pathlib import Path, PurePosixPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from condor_docker_net.cgroups import devices, layout, slices, stats
from condor_docker_net.cgroups.parent import Parent
from condor_docker_net.errors import Error
from condor_docker_net.values import Usage

IO_STAT = """\
7:0 rbytes=0 wbytes=41943040 rios=0 wios=40 dbytes=0 dios=0
259:7 254:0 rbytes=4096 wbytes=41947136 rios=1 wios=41 dbytes=0 dios=0 cost.usage=5 depth=max
"""


def written(count):
    return Usage(read_bytes=0, write_bytes=count, reads=0, writes=1)


def test_io_stat_tolerates_extra_keys_and_devices_without_figures():
    assert stats.parse_io_stat(IO_STAT) == {
        "7:0": Usage(read_bytes=0, write_bytes=41943040, reads=0, writes=40),
        "254:0": Usage(read_bytes=4096, write_bytes=41947136, reads=1, writes=41),
    }


def test_blkio_leaves_out_the_sums():
    sizes = "254:0 Read 4096\n254:0 Write 8192\n254:0 Sync 12288\n254:0 Total 12288\nTotal 12288\n"
    counts = "254:0 Read 1\n254:0 Write 2\n254:0 Discard 0\nTotal 3\n"
    assert stats.parse_blkio(sizes, counts) == {"254:0": Usage(read_bytes=4096, write_bytes=8192, reads=1, writes=2)}


@given(st.text() | st.text("0123456789:= \nrwbytesioReadWrite²"))
def test_no_text_makes_a_parser_fail_or_go_negative(text):
    parsed = [*stats.parse_io_stat(text).values(), *stats.parse_blkio(text, text).values()]
    figures = [*(value for usage in parsed for value in vars(usage).values()), *stats.parse_keyed(text).values()]
    assert all(value is None or value >= 0 for value in figures)


def test_an_empty_io_stat_is_zero_and_a_missing_file_is_unknown(tmp_path):
    parent = Parent(layout.Layout({layout.UNIFIED: tmp_path}), PurePosixPath("/"))
    assert (parent.io(), parent.memory_peak(), parent.memory()) == (None, None, None)
    (tmp_path / "io.stat").write_text("")
    assert devices.count_once(parent.io(), {}).write_bytes == 0


@pytest.mark.parametrize(
    ("io", "stacks", "expected"),
    [
        ({"lv": 100, "sda": 100}, {"lv": ["sda"]}, 100),
        ({"lv": 100}, {"lv": ["sda"]}, 100),
        ({"lv": 100, "sda": 130}, {"lv": ["sda"]}, 130),
        ({"md": 100, "sda": 100, "sdb": 100}, {"md": ["sda", "sdb"]}, 100),
        ({"md": 100, "sda": 50, "sdb": 50}, {"md": ["sda", "sdb"]}, 100),
        ({"sda": 100, "md": 100, "lv": 100}, {"lv": ["md", "sda"], "md": ["sda"]}, 100),
        ({"lv1": 100, "lv2": 20, "sda": 120}, {"lv1": ["sda"], "lv2": ["sda"]}, 120),
        ({"unknown": 7, "sda": 100}, {}, 107),
    ],
)
def test_stacked_devices_count_once(io, stacks, expected):
    assert devices.count_once({name: written(count) for name, count in io.items()}, stacks).write_bytes == expected


def test_the_stack_is_followed_through_partitions(tmp_path):
    (tmp_path / "dev/block").mkdir(parents=True)
    for name, number, slaves in (("dm-0", "253:0", ["md0"]), ("md0", "9:0", ["sda/sda2"]), ("sda", "8:0", [])):
        (tmp_path / name / "slaves").mkdir(parents=True)
        (tmp_path / name / "dev").write_text(number + "\n")
        (tmp_path / "dev/block" / number).symlink_to(tmp_path / name)
        for slave in slaves:
            (tmp_path / name / "slaves" / os.path.basename(slave)).symlink_to(tmp_path / slave)
    (tmp_path / "sda/sda2").mkdir()
    (tmp_path / "sda/sda2/partition").write_text("2\n")
    assert devices.below("253:0", tmp_path) == ["9:0", "8:0"]
    assert devices.below("1:99", tmp_path) == []


def test_layouts():
    hybrid = layout.parse_mounts(
        "tmpfs /sys/fs/cgroup tmpfs ro,mode=755 0 0\n"
        "cgroup2 /sys/fs/cgroup/unified cgroup2 rw,nsdelegate 0 0\n"
        "cgroup /sys/fs/cgroup/cpu,cpuacct cgroup rw,nosuid,cpu,cpuacct 0 0\n"
        "cgroup /sys/fs/cgroup/memory cgroup rw,memory 0 0\n"
        "cgroup /srv/chroot/sys/fs/cgroup/memory cgroup rw,memory 0 0\n"
    )
    assert not hybrid.is_v2
    assert [hybrid.mounts[key].name for key in ("cpu", "memory", "")] == ["cpu,cpuacct", "memory", "unified"]
    assert layout.parse_mounts("cgroup2 /sys/fs/cgroup cgroup2 rw 0 0\n").mounts == {"": Path("/sys/fs/cgroup")}
    with pytest.raises(Error, match="memory controller"):
        layout.parse_mounts("proc /proc proc rw 0 0\n")


def test_a_slice_nests_below_the_sites():
    unit = slices.name("a-b.slice", "12ab")
    assert str(slices.path(unit)) == f"/a.slice/a-b.slice/a-b-condor_docker_net.slice/{unit}"
    assert (slices.run_id_of(unit), slices.run_id_of("a-b.slice")) == ("12ab", None)
