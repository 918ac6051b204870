"""Apptainer and Java. Debian has no Apptainer, so both come from conda-forge, where micromamba is installed."""

import shutil
import subprocess

import pytest
from harness import MB, PAUSE, assert_carried, get, sandbox

pytestmark = pytest.mark.slow

PREFIX = "/opt/runtimes"
JAVA = """
public class Fetch {
    public static void main(String[] arguments) throws Exception {
        new java.net.ServerSocket(0, 1, java.net.InetAddress.getLocalHost()).close();
        try (var socket = new java.net.Socket("192.0.2.2", 5001)) {
            socket.getOutputStream().write("get 5000000\\n".getBytes());
            System.out.println(socket.getInputStream().readAllBytes().length);
        }
    }
}"""


@pytest.fixture(scope="module")
def runtimes(running_pool, tmp_path_factory):
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba")
    folder = tmp_path_factory.mktemp("conda") / "runtimes"
    create = ["micromamba", "create", "-qy", "-p", folder, "--relocate-prefix", PREFIX, "-c", "conda-forge"]
    subprocess.run([*create, "apptainer", "openjdk"], check=True)
    with subprocess.Popen(["tar", "-cC", folder.parent, folder.name], stdout=subprocess.PIPE) as packer:
        sandbox("exec", "--", "tar", "-xC", "/opt", stdin=packer.stdout, check=True)
    shutil.rmtree(folder)
    running_pool.sh(
        "mkdir -p /opt/image; docker export $(docker create --name image sandbox/busybox) | tar -xC /opt/image\n"
        "docker rm image"
    )
    programs = f"SINGULARITY = {PREFIX}/bin/apptainer\nJAVA = {PREFIX}/bin/java"
    with running_pool.restarted_with(f"{programs}\nSINGULARITY_RUN_TEST_BEFORE_JOB = false"):
        yield


def test_an_apptainer_job_is_counted_and_an_ssh_session_into_it_is_named(pool, runtimes, either_way_in):
    script = "test ! -e /usr/bin/python3\n" + get(5 * MB) + PAUSE
    job = pool.submit(script, "container", container_image="/opt/image/", transfer_container="false")
    assert job.received(5 * MB)["DockerNetGaps"] == ""
    pool.attempt(f"condor_ssh_to_job -auto-retry {job.id} true", user="alice")
    job.resume()
    ad = job.succeeded()
    assert_carried(ad["NetworkIn"], 5 * MB)
    assert ad["NetworkMode"] == "nat" and "ssh session" in ad["DockerNetGaps"]


def test_a_job_in_setuid_apptainer_is_counted(pool, runtimes):
    """conda-forge ships no starter-suid, so we make it of the plain starter. It runs only where it was built for."""
    home = pool.sh(f"{PREFIX}/bin/apptainer buildcfg | sed -n 's/^PREFIX=//p'").strip()
    install = f"""mkdir -p {home}/bin; cd {PREFIX}
        cp bin/apptainer {home}/bin; cp -r --parents etc/apptainer libexec/apptainer var/apptainer {home}
        install -m 4755 libexec/apptainer/bin/starter {home}/libexec/apptainer/bin/starter-suid"""
    with pool.changed(install, "rm -r /home/conda"), pool.configured(f"SINGULARITY = {home}/bin/apptainer"):
        script = "test ! -e /usr/bin/python3; cat /proc/self/uid_map\n" + get(5 * MB)
        job = pool.submit(script, "container", container_image="/opt/image/", transfer_container="false")
        ad = job.succeeded()
    assert job.output().split() == ["0", "0", "4294967295"]  # no user namespace, so only setuid can have made it
    assert_carried(ad["NetworkIn"], 5 * MB)
    assert (ad["NumShadowStarts"], ad["NetworkMode"], ad["DockerNetState"]) == (1, "nat", "final")


def test_a_java_universe_job_is_counted(pool, runtimes):
    pool.sh(f"cat >Fetch.java; {PREFIX}/bin/javac Fetch.java", stdin=JAVA.encode(), user="alice")
    job = pool.submit("", "java", executable="../Fetch.class", transfer_input_files="../Fetch.class", arguments="Fetch")
    assert_carried(job.succeeded()["NetworkIn"], 5 * MB)
    assert job.output() == "5000000\n"
