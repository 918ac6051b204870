"""Ordinary jobs that stock HTCondor runs, and that a wrapper or a namespace could break."""

import contextlib
import shlex

import debian
import pytest
from harness import GUEST, MB, PAUSE, assert_carried, get
from jobs import RUNNING
from ways import sysctl

pytestmark = pytest.mark.core


def ran_once(job):
    ad = job.succeeded()
    assert (ad["NumShadowStarts"], ad["DockerNetState"], ad["NetworkMode"]) == (1, "final", "nat")
    return job.output()


def test_ssh_reads_the_nodes_included_configuration(pool, either_way_in):
    folder = "/etc/ssh/ssh_config.d"
    files = f"mkdir -p {folder}/more; echo 'Include \"{folder}/more/*\"' >{folder}/site.conf\n"
    files += f"printf 'Host far\\n Port 2200\\n' >/etc/ssh/port; ln -s /etc/ssh/port {folder}/more/port"
    with pool.changed(files, f"rm -r {folder}/site.conf {folder}/more /etc/ssh/port"):
        output = ran_once(pool.submit(f"ssh -G far; if echo >>{folder}/site.conf; then exit 9; fi"))
    assert "\nport 2200\n" in output


@pytest.mark.slow
def test_a_job_copies_a_file_with_scp(pool, either_way_in):
    keys = "/home/alice/keys"
    prepare = f"mkdir {keys}; cd {keys}; ssh-keygen -qN '' -t ed25519 -f id; head -c {5 * MB} /dev/urandom >data\n"
    prepare += 'echo "[far]:2200 $(cat /etc/ssh/ssh_host_ed25519_key.pub)" >known'
    sshd = f"/usr/sbin/sshd -D -o ListenAddress=192.0.2.2:2200 -o AuthorizedKeysFile={keys}/id.pub -o PidFile=none"
    pool.sh("mkdir -p /run/sshd", far=True)
    with pool.changed(prepare, f"rm -r {keys}", user="alice"), pool.background(sshd, far=True):
        pool.wait("sshd", lambda: pool.sh("ss -Hltn 'sport = 2200'", far=True))
        copy = f"scp -B -P 2200 -i {keys}/id -o UserKnownHostsFile={keys}/known far:{keys}/data ."
        ran_once(job := pool.submit(f"{copy}; cmp data {keys}/data; rm data"))
    assert 5 * MB < job.ad()["NetworkIn"] < 5.5 * MB


def in_a_terminal(pool, command):
    keys = "test -t 0 && echo $(tty) is a terminal; exit\r"
    return pool.sh(f"python3 {GUEST}/terminal.py 80 'Welcome to' '{keys}' {command}", user="alice")


def test_an_ssh_session_has_a_terminal(pool, either_way_in):
    job = pool.submit(PAUSE)
    job.scratch()
    job.wait("running", lambda ad: ad["JobStatus"] == RUNNING)
    shown = in_a_terminal(pool, f"condor_ssh_to_job -auto-retry {job.id}")
    assert any(line.partition("/dev/pts/")[2].endswith(" is a terminal") for line in shown.splitlines()), shown
    job.resume()
    ran_once(job)


@pytest.mark.slow
def test_an_interactive_job_has_a_terminal(pool, either_way_in):
    pool.write("/home/alice/i.sub", "should_transfer_files = yes\nqueue\n", user="alice")
    shown = in_a_terminal(pool, "condor_submit -i i.sub")
    assert any(line.partition("/dev/pts/")[2].endswith(" is a terminal") for line in shown.splitlines()), shown


@pytest.fixture
def carol(pool):
    """A user with more groups. She stays, since HTCondor would take the next user with her uid for her."""
    pool.sh("groupadd -f lab; id carol || useradd -m -G lab,docker carol")
    return "carol"


def test_owners_and_groups_are_real_and_setuid_programs_work(pool, carol):
    with pool.changed("echo 'carol ALL = NOPASSWD: /usr/bin/id' >/etc/sudoers.d/carol", "rm /etc/sudoers.d/carol"):
        script = "stat -c %u /etc/passwd; : >a; chgrp lab a; cp -a a b; stat -c %G b; sudo id -u"
        assert ran_once(pool.submit(script, user=carol)).split() == ["0", "lab", "0"]


@pytest.mark.slow
def test_a_job_mounts_with_fusermount(pool, tmp_path):
    if pool.attempt("test -c /dev/fuse").returncode:
        pytest.skip("needs /dev/fuse")
    script = "mkdir lower view; echo seen >lower/file; fuse-overlayfs -o lowerdir=lower view\n"
    script += "trap 'fusermount3 -u view' EXIT; cat view/file; findmnt -no FSTYPE view"
    with (
        debian.lent(pool, tmp_path, "fuse3", "libfuse3-3", "fuse-overlayfs") as paths,
        pool.changed("chmod 666 /dev/fuse", f"chmod {pool.sh('stat -c %a /dev/fuse').strip()} /dev/fuse"),
    ):
        pool.sh(paths + "chmod 4755 $(command -v fusermount3)")  # as the package does when it is installed
        assert ran_once(pool.submit(paths + script)).split() == ["seen", "fuse.fuse-overlayfs"]


@pytest.mark.slow
def test_a_job_maps_its_subordinate_ids_with_newuidmap(pool, tmp_path):
    own, first = pool.sh("id -u alice; grep ^alice: /etc/subuid | cut -d: -f2").split()
    ranges = f"0 {own} 1 1 {first} 1000"
    script = "mkfifo ready; unshare --user sh -c ': >ready; exec sleep 600' & : <ready\n"
    script += f"trap 'kill $!' EXIT; newuidmap $! {ranges}; cat /proc/$!/uid_map; rm ready"
    with debian.lent(pool, tmp_path, "uidmap") as paths:
        assert ran_once(pool.submit(paths + script)).split() == ranges.split()


def test_a_job_reads_the_descriptors_of_its_owners_other_processes(pool):
    with pool.background("sleep 3600", user="alice") as other:
        assert ran_once(pool.submit(f"readlink /proc/{other}/fd/0")) == "/dev/null\n"


def busybox_job(pool, **commands):
    """No shell of the node's comes first, which the job's libraries and limits would reach as well."""
    arguments = "\"sh -c 'ulimit -s; echo $LD_LIBRARY_PATH $LD_PRELOAD'\""
    return pool.submit("", executable="/usr/bin/busybox", transfer_executable="false", arguments=arguments, **commands)


def test_the_jobs_libraries_and_limits_reach_only_the_job(pool, either_way_in):
    thread = "#include <pthread.h>\n#include <unistd.h>\nstatic void *rest(void *x) { pause(); return x; }\n"
    thread += "__attribute__((constructor)) void start(void) { pthread_t t; pthread_create(&t, 0, rest, 0); }"
    pool.sh(
        "mkdir -p broken; for name in m.so.6 z.so.1 expat.so.1; do echo no library >broken/lib$name; done\n"
        "cc -shared -fPIC -o thread.so -x c -",
        stdin=thread.encode(),
        user="alice",
    )
    libraries = busybox_job(pool, environment="LD_LIBRARY_PATH=/home/alice/broken")
    threads = pool.submit("ls /proc/$$/task | wc -l", environment="LD_PRELOAD=/home/alice/thread.so")
    stacks = [busybox_job(pool, my_StackSize=kibibytes << 10) for kibibytes in (64, 384, 65536)]
    assert ran_once(libraries).endswith("\n/home/alice/broken\n")
    assert ran_once(threads) == "2\n"
    assert [int(ran_once(job)) for job in stacks] == [512, 384, 65536]  # the starter itself needs more than 256


@pytest.mark.parametrize("shared", [True, False], ids=["shared", "transferred"])
def test_a_program_that_cannot_be_executed_holds_its_job_as_on_stock(pool, shared):
    pool.write("/home/alice/data", "#!/bin/sh\n", user="alice")
    pool.write("/home/alice/text", "true\n", "755", user="alice")
    pool.write("/home/alice/windows", "#!/no/such/shell\n", "755", user="alice")
    errors = {"/home/alice/text": 8, "/home/alice/windows": 2}
    errors |= {"/no/such/program": 2, "/home/alice/data": 13} if shared else {}
    options = {"transfer_executable": "false", "should_transfer_files": "no"} if shared else {}
    jobs = [pool.submit("", executable=program, **options) for program in errors]
    for job, (program, number) in zip(jobs, errors.items(), strict=True):
        ad = job.held()
        assert (ad["HoldReasonCode"], ad["HoldReasonSubCode"], ad["NumShadowStarts"]) == (6, number, 1)
        assert program.rpartition("/")[2] + "'" in ad["HoldReason"]
    if shared:
        pool.sh(f"chmod +x data; condor_release {jobs[-1].id}", user="alice")
        assert jobs[-1].succeeded()["DockerNetState"] == "final"


def test_such_a_program_under_a_policy_and_an_ad_that_is_too_large_hold_with_subcodes_of_their_own(pool):
    pool.write("/home/alice/text", "true\n", "755", user="alice")
    restricted = pool.submit("", executable="/home/alice/text", my_OutboundConnectivity="false")
    pool.sh(
        "for n in $(seq 90); do printf '+Pad%s = \"%0100000d\"\\n' $n 0; done >/home/alice/padding.sub", user="alice"
    )
    large = pool.submit("true", **{"include : /home/alice/padding.sub\nmy_Padded": "true"})
    for job, code, words in ((restricted, 105, "text"), (large, 106, "8 MiB")):
        held = f"condor_q {job.id} -constraint 'JobStatus == 5' -af HoldReasonSubCode HoldReason"
        subcode, reason = pool.wait("the hold", lambda held=held: pool.sh(held)).split(maxsplit=1)
        assert int(subcode) == code and words in reason


def test_a_job_may_remove_its_initial_directory(pool, either_way_in):
    pool.sh("mkdir -p doomed/inner", user="alice")
    job = pool.submit(
        get(MB) + "rm -r /home/alice/doomed",
        should_transfer_files="no",
        initialdir="/home/alice/doomed/inner",
        output=None,
        error=None,
        log=None,
    )
    ad = job.succeeded()
    assert_carried(ad["NetworkIn"], MB)
    assert ad["DockerNetState"] == "final"
    pool.wait("the directory to be gone", lambda: pool.attempt("test -e /home/alice/doomed").returncode)


def test_sys_shows_the_jobs_own_interfaces(pool, either_way_in):
    script = "cd /sys/class/net; ls; cat eth0/address; ls /sys/devices/virtual/net; ls /sys/fs/cgroup"
    expected = [
        "eth0",
        "lo",
        pool.sh("cat /sys/class/net/bond1/address").strip(),
        "eth0",
        "lo",
        *pool.sh("ls /sys/fs/cgroup").split(),
    ]
    assert ran_once(pool.submit("export LC_ALL=C.UTF-8\n" + script)).split() == expected


def test_a_job_has_the_nodes_network_sysctls(pool, either_way_in):
    tuned = {
        "net.ipv4.tcp_slow_start_after_idle": "0",
        "net.ipv4.tcp_retries2": "7",
        "net.ipv4.tcp_rmem": "8192 262144 8388608",
        "net.ipv4.ip_unprivileged_port_start": "500",
        "net.ipv4.ip_local_port_range": "600 50000",  # which the kernel refuses before the one above
        "net.ipv4.ip_local_reserved_ports": ",".join(map(str, range(20000, 20600, 2))),
        "net.ipv4.conf.all.arp_announce": "2",
        "net.ipv6.bindv6only": "1",
        "net.unix.max_dgram_qlen": "77",
    }
    with contextlib.ExitStack() as stack:
        stack.callback(pool.sh, "echo >/proc/sys/net/ipv4/ip_local_reserved_ports")
        for name, value in tuned.items():
            stack.enter_context(sysctl(pool, name, value))
        output = ran_once(pool.submit(f"/usr/sbin/sysctl -n {' '.join(tuned)}"))
    assert [" ".join(line.split()) for line in output.splitlines()] == list(tuned.values())


@pytest.mark.parametrize("mode", ["nat", "host"])
def test_a_container_that_is_not_counted_is_named(pool, carol, mode):
    with pool.configured(f"DOCKER_NET_MODE = {mode}"):
        bystander = pool.submit(PAUSE)
        bystander.scratch()
        ad = pool.run(f"docker run --rm sandbox/busybox sh -ec {shlex.quote(get(5 * MB))}", user=carol)
        bystander.resume()
        assert "Docker" not in bystander.succeeded()["DockerNetGaps"]
    assert ad["NetworkIn"] < MB and "DOCKER_NET_CONTAINERS" in ad["DockerNetGaps"]
