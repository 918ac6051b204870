"""Known amounts in, the figures that a user sees out."""

import pytest
from control import url, web_server
from harness import MB, PAUSE, MiB, assert_carried, both_universes, get, put, python, spike, write_direct

SLOW_PLUGIN = """#!/bin/sh
test "$1" != -classad || exec printf '%s\\n' 'MultipleFileSupport = true' 'SupportedMethods = "slow"'
sleep 4
echo '[TransferSuccess = true; TransferUrl = "slow://x"; TransferFileName = "output"; TransferTotalBytes = 0]' >"$4"
"""


@pytest.mark.core
@both_universes
@pytest.mark.smoke
def test_a_short_job_ends_with_exact_totals(pool, universe):
    with web_server(pool):
        work = get(20 * MB) + put(5 * MB) + write_direct(20) + spike(100)
        job = pool.submit(work, universe, transfer_input_files=url(3 * MB))
        ad = job.succeeded()
    assert 3 * MB < ad["NetworkStagedIn"] < 3.3 * MB
    assert_carried(ad["NetworkIn"], 20 * MB)
    assert_carried(ad["NetworkOut"], 5 * MB)
    assert 20 * MiB <= ad["BlkioWriteBytes"] <= 21 * MiB
    pool.assert_peak(ad, 100 * MiB, 140 * MiB)
    assert ad["NetworkPacketsIn"] > 20 * MB / 65536 and ad["NetworkPacketsOut"] > 5 * MB / 65536
    assert ad["BlkioWrites"] >= 5
    assert (ad["DockerNetState"], ad["DockerNetRun"], ad["DockerNetGaps"]) == ("final", 1, pool.no_gaps)
    mode = pool.mode if universe == "vanilla" else "nat"
    assert ad["NetworkMode"] == mode and ad["NetworkAddress"].startswith({"nat": "198.18.", "node": "192.0.2.1"}[mode])
    assert ad["CumulativeNetworkIn"] == ad["NetworkIn"]
    assert not [name for name in ad if name.startswith("Chirp")]
    (row,) = job.records()
    assert (row["owner"], row["global_id"], row["run_number"]) == ("alice", ad["GlobalJobId"], 1)
    assert (row["network_in"], row["network_out"]) == (ad["NetworkIn"], ad["NetworkOut"])
    assert (row["write_bytes"], row["memory_peak"]) == (ad["BlkioWriteBytes"], ad.get("MemoryPeakBytes"))


@pytest.mark.core
def test_htcondors_own_attributes_mirror_ours(pool):
    """After one update in mid-run. One in the job's last milliseconds would leave HTCondor's own figures."""
    script = get(MB) + PAUSE + get(5 * MB) + put(2 * MB) + write_direct(5) + ": >output"
    pool.write("/home/alice/slow", SLOW_PLUGIN, "755", user="alice")
    slow = {"transfer_plugins": "slow=/home/alice/slow", "transfer_output_remaps": '"output=slow://x"'}
    # The one update must not come before a container has started, which takes seconds on a busy machine.
    with pool.configured(f"STARTER_INITIAL_UPDATE_INTERVAL = {pool.patience // 5}\nSTARTER_UPDATE_INTERVAL = 3600"):
        jobs = [pool.submit(script, universe, **more) for universe in ("vanilla", "docker") for more in ({}, slow)]
        for job in jobs:
            job.wait("the update", lambda ad: "DockerNetState" in ad)
            job.resume()
        ads = [job.succeeded() for job in jobs]
    for ad in ads:
        assert ad["NetworkInputMb"] == pytest.approx(ad["NetworkIn"] / MB)
        assert ad["NetworkOutputMb"] == pytest.approx(ad["NetworkOut"] / MB)
        assert ad["BlockWriteKbytes"] == ad["BlkioWriteBytes"] // 1024 >= 5 * 1024
        assert ad["BlockReadKbytes"] == ad["BlkioReadBytes"] // 1024
        for figure in ("ReadBytes", "WriteBytes", "Reads", "Writes"):
            assert ad[f"Block{figure}"] == ad[f"Blkio{figure}"]


@pytest.mark.core
@both_universes
@pytest.mark.smoke
def test_loopback_counts_nothing(pool, universe):
    blocks = 50 if pool.is_vm else 1000
    dd = f"busybox dd bs={MB} count={blocks} iflag=fullblock"
    ad = pool.run(
        f"busybox nc -l -p 7000 -e {dd} if=/dev/zero &\n"
        f"until busybox nc 127.0.0.1 7000 -e {dd} of=/dev/null 2>&1 | grep '^{blocks}+0 records in'\n"
        "do sleep 0.1; done",
        universe,
    )
    assert ad["NetworkIn"] + ad["NetworkOut"] < 2000


@pytest.mark.core
@both_universes
def test_totals_are_live_in_condor_q_and_status(pool, universe):
    job = pool.submit(get(10 * MB) + PAUSE + get(10 * MB), universe)
    assert job.received(10 * MB)["DockerNetState"] == "running"
    received, sent = map(int, pool.sh(f"condor_q {job.id} -af NetworkIn NetworkOut", user="alice").split())
    assert_carried(received, 10 * MB)
    assert 0 < sent < MB
    (entry,) = pool.status()
    assert (entry["ClusterId"], entry["Owner"], entry["NetworkIn"]) == (job.cluster, "alice", received)
    row = pool.sh("condor_docker_net status", user="bob").splitlines()[1]
    assert row.startswith(job.id) and entry["NetworkAddress"] in row and f"{received / MB:.1f} MB" in row
    job.resume()  # the other half comes in the job's last moment
    assert_carried(job.succeeded()["NetworkIn"], 20 * MB)


@both_universes
def test_much_sent_and_little_received_also_to_the_node_itself(pool, universe):
    with pool.server("192.0.2.1", 5002):
        targets = [("192.0.2.2", 5001), ("192.0.2.1", 5002)]
        jobs = [pool.submit(put(100 * MB, *target) + get(10 * MB, *target), universe) for target in targets]
        for ad in (job.succeeded() for job in jobs):
            assert_carried(ad["NetworkOut"], 100 * MB)
            assert_carried(ad["NetworkIn"], 10 * MB)


def test_udp_is_counted(pool):
    ad = pool.run(
        python("""
import socket
s = socket.socket(type=socket.SOCK_DGRAM)
s.settimeout(20)
s.connect(("192.0.2.2", 5001))
for _ in range(10_000):
    s.send(b"1000".ljust(10_000))
    assert len(s.recv(2000)) == 1000""")
    )
    assert_carried(ad["NetworkOut"], 100 * MB)
    assert_carried(ad["NetworkIn"], 10 * MB)


def test_a_container_universe_job_on_docker_is_counted(pool):
    ad = pool.run(get(5 * MB), "container", container_image="docker://sandbox/busybox")
    assert_carried(ad["NetworkIn"], 5 * MB)


@both_universes
@pytest.mark.slow
def test_an_idle_job_among_busy_ones_is_charged_nothing(pool, universe):
    idle = pool.submit(PAUSE, universe)
    idle.scratch()
    for busy in pool.submit(get(30 * MB), count=4):
        assert_carried(busy.succeeded()["NetworkIn"], 30 * MB)
    idle.resume()
    ad = idle.succeeded()
    assert ad["NetworkIn"] + ad["NetworkOut"] < 2000


def test_more_than_4_gib_neither_wraps_nor_rounds(pool):
    size = 5 * 2**30 + 1
    job = pool.submit(
        python(f"""
import socket
s = socket.create_connection(("192.0.2.2", 5001))
s.sendall(b"get {size}\\n")
room = bytearray(1 << 20)
while s.recv_into(room):
    pass""")
    )
    ad = job.succeeded()
    assert_carried(ad["NetworkIn"], size)
    assert isinstance(ad["NetworkIn"], int) and ad["NetworkIn"] == job.records()[0]["network_in"]


@both_universes
@pytest.mark.slow
def test_a_small_job_inherits_nothing_from_a_big_one_in_its_slot(pool, universe):
    big_part = get(50 * MB) + write_direct(30) + spike(200)
    script = f'if test "$1" = 0; then\n{big_part}fi\n' + get(MB)
    big, small = (
        job.succeeded() for job in pool.submit(script, universe, count=2, arguments="$(Process)", request_cpus=8)
    )
    assert big["LastRemoteHost"] == small["LastRemoteHost"] and big["MemoryPeakBytes"] > 200 * MiB
    assert_carried(small["NetworkIn"], MB)
    assert small["BlkioWriteBytes"] < MiB and small["MemoryPeakBytes"] < 50 * MiB


def test_page_cache_is_not_anonymous_memory_but_dev_shm_is(pool):
    cached = pool.submit(
        python("""
import os
held = b"x" * 50_000_000
with open("big", "wb") as file:
    for _ in range(1000):
        file.write(bytes(1_000_000))
with open("big", "rb") as file:
    while file.read(1_000_000):
        pass
os.remove("big")"""),
        request_memory=2000,
    )
    shared = pool.submit(f"busybox head -c {200 * MB} /dev/zero >/dev/shm/big; sleep 2")
    ad = cached.succeeded()
    assert 50 * MB <= ad["MemoryPeakAnonBytes"] <= 70 * MB and ad["MemoryPeakBytes"] > 500 * MB
    assert 200 * MB <= shared.succeeded()["MemoryPeakAnonBytes"] <= 215 * MB


def test_direct_reads_are_counted(pool):
    ad = pool.run(
        "busybox dd if=/dev/zero of=f bs=1M count=8 oflag=direct\n"
        + "busybox dd if=f of=/dev/null bs=1M iflag=direct\n" * 3
        + "rm f"
    )
    assert 24 * MiB <= ad["BlkioReadBytes"] <= 25 * MiB and ad["BlkioReads"] >= 6


@pytest.mark.core
@pytest.mark.smoke
def test_buffered_writes_are_counted_on_v2_and_named_on_v1(pool):
    ad = pool.run("busybox dd if=/dev/zero of=f bs=1M count=30; sleep 1; sync; rm f")
    if pool.attempt("test -e /sys/fs/cgroup/cgroup.controllers").returncode == 0:
        assert 30 * MiB <= ad["BlkioWriteBytes"] <= 31 * MiB and ad["DockerNetGaps"] == pool.no_gaps
    else:
        assert "buffered writes" in ad["DockerNetGaps"]


@pytest.mark.parametrize("stack", ["loop", pytest.param("device-mapper", marks=pytest.mark.vm)])
def test_writes_through_a_stacked_device_count_once(pool, stack):
    make = "fallocate -l 100M /home/disk; device=$(losetup --find --show --direct-io=on /home/disk)\n"
    unmake = "umount /mnt\n"
    if stack == "device-mapper":
        make += 'dmsetup create test --table "0 204800 linear $device 0"; device=/dev/mapper/test\n'
        unmake += "dmsetup remove --retry test\n"
    make += "mkfs.ext4 -q -O ^has_journal -E nodiscard $device; mount $device /mnt; chmod 777 /mnt"
    with pool.changed(make, unmake + "losetup -d $(losetup -nO NAME -j /home/disk); rm /home/disk"):
        ad = pool.run(write_direct(40, "/mnt/f"))
    assert 40 * MiB <= ad["BlkioWriteBytes"] <= 41 * MiB
