"""Work outside a job's process tree: `track`, `orphan`, and containers that a job starts."""

import json
import shlex

import pytest
from harness import MB, PAUSE, MiB, assert_carried, get, python, spike, write_direct
from ways import way_in

# One second of CPU. `ulimit -t` goes by sampled ticks, which on a busy machine can be a tenth off.
BURN = f"sh -c 'while read {'x ' * 13}u s x </proc/self/stat && test $((u + s)) -lt 100; do :; done'\n"
WORK = get(10 * MB) + write_direct(10, "direct.$$") + spike(60) + BURN
# Works each time that the file `go` appears, and removes the file when it is done.
SERVER = f"while :; do until test -e go; do sleep 0.2; done\n{WORK}rm go; done"
TRACK, ORPHAN = "condor_docker_net track", "condor_docker_net orphan"
IMAGE = "sandbox/busybox"


def sh(script):
    return f"sh -ec {shlex.quote(script)}"


def assert_charged(pool, ad, times, own=0):
    """WORK was done that many times, beside the job's own download."""
    assert_carried(ad["AdoptedNetworkIn"], times * 10 * MB)
    assert_carried(ad["NetworkIn"], times * 10 * MB + own)
    assert times * 10 * MiB <= ad["AdoptedBlkioWriteBytes"] <= ad["BlkioWriteBytes"] <= (times * 10 + 1) * MiB
    assert not pool.has_memory_peak or 60 * MiB <= ad["AdoptedMemoryPeakBytes"] <= ad["MemoryPeakBytes"]
    assert 0.9 * times <= ad["AdoptedCpuSeconds"] < (60 if pool.is_vm else 1.9) * times


def refusal(pool, command, user="alice"):
    done = pool.attempt(command, user=user)
    assert done.returncode == 1, done
    return done.stderr


def is_alive(pool, pid):
    return pool.attempt(f"ps -o stat= -p {pid}").stdout[:1] not in ("", "Z")


@pytest.mark.core
def test_a_tracked_command_runs_in_the_job_and_ends_with_it(pool, either_way_in):
    first, second = pool.submit(get(3 * MB) + PAUSE), pool.submit(PAUSE, "docker", user="bob")
    first.scratch(), second.scratch()
    address = pool.sh(f"{TRACK} -j {first.id} -- {sh(WORK + 'hostname -i; grep CapEff /proc/$$/status')}", user="alice")
    assert address.split() == [first.journal()["link"]["address"], "CapEff:", "0" * 16]
    pool.sh(f"cd /home; {TRACK} -j {second.id} -- {sh(WORK)}")
    pool.sh(f"{TRACK} -j {second.id} -- {sh(WORK)}", user="bob")
    assert pool.attempt(f"{TRACK} -j {first.id} -- sh -c 'exit 7'", user="alice").returncode == 7
    pool.sh(f"{TRACK} -j {first.id} -b -- sleep 987", user="alice")
    pid = pool.sh("pgrep -xf '.*/sleep 987'").strip()

    assert "belongs to bob" in refusal(pool, f"{TRACK} -j {second.id} -- touch ran")
    assert "no job '999999.0'" in refusal(pool, f"{TRACK} -j 999999.0 -b -- touch ran")
    assert "name one with -j" in refusal(pool, f"{TRACK} -- touch ran")
    assert "there is no process" in refusal(pool, f"sleep 0 & wait; {TRACK} -j {first.id} -a $!")
    assert "another user's" in refusal(pool, f"{TRACK} -j {first.id} -a 1")
    assert "part of the system" in refusal(pool, f"{TRACK} -j {first.id} -a 1", "root")
    assert "no container" in refusal(pool, f"{TRACK} -j {first.id} --container ../info")
    assert "belongs to alice" in refusal(pool, f"{TRACK} -j {first.id} -a $$", "bob")
    assert pool.attempt("test -e ran", user="alice").returncode

    (live,) = (job for job in pool.status() if job["ClusterId"] == first.cluster)
    assert_carried(live["AdoptedNetworkIn"], 10 * MB)
    assert pool.sh("condor_docker_net status").count("adopted:") == 2
    first.resume(), second.resume()
    assert_charged(pool, first.succeeded(), 1, own=3 * MB)
    assert_charged(pool, second.succeeded(), 2)
    assert not is_alive(pool, pid)
    assert json.loads(first.records()[0]["details"])["AdoptedCpuSeconds"] >= 0.9


def test_a_command_takes_the_way_in_with_which_its_job_started(pool):
    """Under `user`, the file with the capability stays only for earlier jobs, and can go at any moment after them."""

    def network_of(job, user):
        return pool.sh(f"{TRACK} -j {job.id} -- readlink /proc/self/ns/net", user=user)

    earlier = pool.submit(PAUSE, "docker", user="bob")
    earlier.scratch()
    with way_in(pool, "user"):
        later = pool.submit(PAUSE, "docker", user="bob")
        later.scratch()
        nodes = pool.sh("readlink /proc/self/ns/net")
        assert network_of(earlier, "bob") == network_of(earlier, "root") != nodes
        assert network_of(later, "bob") == nodes != network_of(later, "root")
        earlier.resume(), later.resume()
        earlier.succeeded(), later.succeeded()


@pytest.mark.core
def test_a_daemon_is_handed_from_job_to_job_and_outlives_both(pool):
    def work():
        pool.sh("touch go", user="alice")
        pool.wait("the work", lambda: pool.attempt("test -e go", user="alice").returncode)

    before = pool.inventory()
    with pool.background(sh(SERVER), user="alice") as pid:
        home = pool.sh(f"cat /proc/{pid}/cgroup")
        api = f"from condor_docker_net import tracking; print(tracking.track_process({pid}))"
        first = pool.submit(f"/opt/condor_docker_net/bin/python -c '{api}'\n{PAUSE}")  # with no job named
        second = pool.submit(PAUSE)
        first.scratch(), second.scratch()
        work()
        assert f"already belongs to job {first.id}" in refusal(pool, f"{TRACK} -j {second.id} -a {pid}")
        pool.kill_daemon()
        pool.sh(f"{ORPHAN} {pid}", user="alice")
        assert pool.sh(f"cat /proc/{pid}/cgroup") == home
        assert "belongs to no job" in refusal(pool, f"{ORPHAN} {pid}")
        work()  # for nobody
        pool.sh(f"{TRACK} -j {second.id} -a {pid}")
        first.resume()
        ad = first.succeeded()
        work(), work()
        assert "only root may take it out" in refusal(pool, f"{ORPHAN} -a {pid}")
        own = pool.sh(f"pgrep -of 'sh {second.scratch()}/'").strip()
        assert "cannot let it go" in refusal(pool, f"{ORPHAN} {own}")
        pool.sh(f"{ORPHAN} -j {second.id} -a {pid}")
        second.resume()
        assert_charged(pool, second.succeeded(), 2)
        assert is_alive(pool, pid)
    assert_charged(pool, ad, 1)
    assert "already held" in ad["DockerNetGaps"] and f"job='{first.id}'" in first.output()
    pool.assert_as_before(before)


@pytest.mark.core
def test_running_containers_are_adopted_and_let_go(pool):
    before = pool.inventory()
    job, neighbour = pool.submit(PAUSE), pool.submit(get(MB) + PAUSE)
    once = f"{WORK}touch ready; until test -e go; do sleep 0.2; done\n{WORK}"
    scripts = {"brief": once, "kept": "sleep 999", "freed": "sleep 999"}
    starts = [f"docker run -d --name {name} {IMAGE} {sh(script)}" for name, script in scripts.items()]
    with pool.changed("\n".join(starts), "docker rm -f brief kept freed"):
        pool.wait("the first work", lambda: not pool.attempt("docker exec brief test -e ready").returncode)
        job.scratch(), neighbour.scratch()
        assert "another user's" in refusal(pool, f"{TRACK} -j {job.id} --container brief")
        for name in scripts:
            pool.sh(f"{TRACK} -j {job.id} --container {name}")
        assert f"job {job.id}" in refusal(pool, f"{TRACK} -j {neighbour.id} --container kept", "root")
        assert pool.sh("docker exec brief touch go; docker wait brief") == "0\n"
        pool.sh(f"{ORPHAN} --container freed")
        job.resume(), neighbour.resume()
        assert_charged(pool, job.succeeded(), 1)
        assert "AdoptedNetworkIn" not in neighbour.succeeded()
        assert pool.sh("docker exec freed true; docker ps --format '{{.Names}}' -f ancestor=" + IMAGE) == "freed\n"
    pool.assert_as_before(before)


@pytest.fixture
def docker_for_alice(pool):
    with pool.changed("gpasswd -a alice docker", "gpasswd -d alice docker"):
        yield


COMPOSE = {
    "services": {
        "db": {"image": IMAGE, "command": "nc -ll -p 99 -e echo from db", "ports": ["8099:99"]},
        "work": {
            "image": IMAGE,
            "command": ["sh", "-ec", ("until nc db 99; do sleep 0.2; done\n" + WORK).replace("$", "$$")],
            "depends_on": ["db"],
        },
    }
}
SDK = python(f"""
import docker
print(docker.DockerClient("unix://var/run/docker.sock", version="auto").containers.run(
    {IMAGE!r}, ["sh", "-ec", {WORK + "echo from the SDK"!r}]).decode())""")


@pytest.mark.core
def test_containers_that_jobs_start_are_charged_to_them_and_removed(pool, docker_for_alice):
    before, networks = pool.inventory(), pool.sh("docker network ls -q -f driver=bridge")
    cli = (
        f"echo from stdin | docker run --rm -i {IMAGE} {sh(WORK + 'cat')}\n"
        f"env -i docker run -d --restart always --name detached {IMAGE} {sh(WORK + 'touch done; sleep 999')} >&2\n"
        f"until docker exec detached test -e done; do sleep 0.3; done\n{get(3 * MB)}"
        f"docker run --rm {IMAGE} sh -c 'touch /tmp/x; sleep 0.5; ! nc 192.0.2.2 5002'\n"
        f"docker run --network host {IMAGE} true 2>&1 | grep -o 'would escape'\n{PAUSE}"
    )
    compose = (
        f"cat >compose.yaml <<'END'\n{json.dumps(COMPOSE)}\nEND\nexport HOME=$PWD\n"
        "docker compose run -T --rm work\nbusybox nc 127.0.0.1 8099\n"
    )
    knobs = "DOCKER_NET_CONTAINERS = true\nDOCKER_NET_EGRESS = deny any tcp 5002\nDOCKER_NET_MODE = TARGET.WantMode"
    with pool.configured(knobs):
        path = {"environment": "PATH=/usr/bin"}
        jobs = [pool.submit(script, **path) for script in (cli, compose, SDK)]
        on_host = pool.submit(f"docker run {IMAGE} {sh(WORK)}", my_WantMode='"host"', **path)
        without = pool.submit("docker ps 2>&1 | grep -i 'permission denied'", user="bob", **path)
        jobs[0].scratch()
        label = f"condor_docker_net.run={jobs[0].journal()['id']}"
        with pool.changed(f"docker run -d --name bystander -l {label} {IMAGE} sleep 999", "docker rm -f bystander"):
            pool.kill_daemon()
            jobs[0].resume()
            ads = [job.succeeded() for job in (*jobs, on_host, without)]
            assert pool.sh("docker ps -a --format '{{.Names}} {{.State}}'") == "bystander running\n"
    assert jobs[0].output() == "from stdin\nwould escape\n" and ads[0]["NetworkDeniedPackets"] == 1
    assert (jobs[1].output(), jobs[2].output().strip()) == ("from db\n" * 2, "from the SDK")
    assert_charged(pool, ads[0], 2, own=3 * MB)
    for ad in ads[1:4]:
        assert_charged(pool, ad, 1)
    assert pool.sh("docker network ls -q -f driver=bridge") == networks
    pool.assert_as_before(before)


@pytest.mark.faults
def test_an_attached_container_survives_the_daemon_and_goes_when_the_starter_is_killed(pool, docker_for_alice):
    script = f"docker run --name attached {IMAGE} {sh('until test -e go; do sleep 0.2; done; ' + get(5 * MB))}\n"
    script += f"docker run -d --name detached {IMAGE} sleep 999\n{PAUSE}"
    with pool.configured("DOCKER_NET_CONTAINERS = true", setup=True):
        job = pool.submit(script, environment="PATH=/usr/bin", periodic_remove="NumShadowStarts > 1")
        pool.wait("the container", lambda: not pool.attempt("docker exec attached true").returncode)
        pool.kill_daemon()
        pool.sh("docker exec attached touch go")
        job.scratch()
    pool.sh(f"condor_hold {job.id} & kill -9 {job.journal()['starter']}; wait")
    assert_carried(job.records()[0]["network_in"], 5 * MB)
    assert pool.sh("docker ps -aq") == ""


@pytest.mark.vm
def test_adopted_work_shares_the_jobs_memory_limit_and_keeps_its_device_rules(pool):
    job = pool.submit(PAUSE, request_memory=128)
    job.scratch()
    assert pool.attempt(f"{TRACK} -j {job.id} -- {spike(400)}", user="alice").returncode == 137
    script = "until test -e go; do sleep 0.2; done; mknod /dev/disk b $0 $1; head -c 1 /dev/disk"
    disk = pool.sh("tr : ' ' </sys/block/vda/dev").strip()
    with pool.changed(f"docker run -d --name prying {IMAGE} {sh(script)} {disk}", "docker rm -f prying"):
        pool.sh(f"{TRACK} -j {job.id} --container prying; docker exec prying touch go; docker wait prying")
        assert "Operation not permitted" in pool.sh("docker logs prying 2>&1")
