"""The pure parts of hooks, device plugins and the Docker proxy."""

import asyncio
import json
import shutil
import socket
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from condor_docker_net import attributes, paths
from condor_docker_net.core.parts import duties
from condor_docker_net.devices import Runtime, plugin_process
from condor_docker_net.docker import proxy
from condor_docker_net.errors import Error
from condor_docker_net.kernel.system import run_program
from condor_docker_net.network import guests, netlink
from condor_docker_net.settings import ads

FORMATS = Path(__file__).with_name("formats")


def test_version_1_duties_open_whole_and_are_still_written_so(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "DUTIES", tmp_path)
    shutil.copy(FORMATS / "duties-1.json", tmp_path)
    (tmp_path / "torn.json").write_text('{"version": 1, "dut')
    (owed,), (complaint,) = duties.load()
    assert owed.loans == [duties.Loan("FPGA", ("fpga", "/srv/cards"), ("a",), True)] and "torn.json" in complaint
    assert owed.launch.runtime is Runtime.VANILLA
    asyncio.run(owed.save())
    assert json.loads(owed.path.read_text()) == json.loads((FORMATS / "duties-1.json").read_text())


def test_what_a_hook_prints_is_read_as_people_write_it():
    text = '\ufeffPort = "a 7"\r\n\r\n  Vlan=12  \r\nOk = true\nShare = 0.5\n'
    assert ads.read_printed(text, {"Vlan": 1}) == ({"Port": "a 7", "Vlan": 12, "Ok": True, "Share": 0.5}, [])


PARTS = st.sampled_from(["NetworkIn = 1\n", "ChirpNetworkIn_x = 1\n", "A = ", "B = ", "1", '"x"', "{", "\n"])


@given(st.lists(PARTS | st.text(max_size=4)))
def test_no_output_of_a_hook_gives_more_than_plain_values_under_names_of_its_own(parts):
    values, _ = ads.read_printed("".join(parts), {})
    assert all(name.isidentifier() and not attributes.is_ours(name) for name in values)
    assert all(type(value) in (int, float, str, bool) for value in values.values())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("absent",), "no device plugin 'absent'"),
        (("nodes", "fuse"), "patterns below /dev"),
        (("interfaces",), "names"),
    ],
)
def test_a_device_knob_that_cannot_work_is_explained(words, cause):
    with pytest.raises(Error, match=cause):
        run_program(*plugin_process.COMMAND, stdin=plugin_process.Question("list", "X", words).encode().decode())


@given(st.text("tcpud:0123456789 -;}", max_size=30))
def test_a_containers_ports_are_numbers_or_refused(text):
    try:
        ports = guests.plan("e" * 12, text, [], 1500).ports
    except Error as error:
        assert "cannot publish" in str(error)
    else:
        assert all(port.protocol in ("tcp", "udp") and 0 < port.outer < 65536 > port.inner > 0 for port in ports)


@given(st.dictionaries(st.integers(1, 0x3FFF), st.binary(max_size=9), max_size=5), st.binary(max_size=40))
def test_netlink_attributes_come_back_as_they_went_and_noise_ends(values, noise):
    assert netlink.attributes(b"".join(netlink.attribute(*item) for item in values.items())) == values
    assert len(list(netlink.messages(noise))) <= len(noise) // 16


def through_proxy(request):
    (client, near), (far, dockerd) = socket.socketpair(), socket.socketpair()
    with client, near, far, dockerd:
        thread = threading.Thread(target=proxy.Proxy(near, far).requests)
        thread.start()
        client.sendall(request)
        client.shutdown(socket.SHUT_WR)
        thread.join()
        return dockerd.makefile("rb").read()


@given(st.lists(st.tuples(st.booleans(), st.lists(st.binary(min_size=1, max_size=50), max_size=3)), max_size=4))
def test_the_proxy_passes_other_requests_byte_for_byte_whatever_their_bodies_look_like(requests):
    wire = b""
    for chunked, pieces in requests:
        pieces = [*pieces, b"\r\nPOST /containers/create HTTP/1.1\r\n\r\n"]
        if chunked:
            chunks = b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in [*pieces, b""])
            rest = b"Transfer-Encoding: chunked\r\n\r\n" + chunks
        else:
            rest = b"content-length: %d\r\n\r\n%s" % (sum(map(len, pieces)), b"".join(pieces))
        wire += b"PUT /v1.44/containers/x/archive HTTP/1.1\r\n" + rest
    assert through_proxy(wire) == wire
