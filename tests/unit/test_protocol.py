import asyncio
import socket
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from condor_docker_net.daemon import server
from condor_docker_net.errors import Error
from condor_docker_net.schedulers.htcondor import chirp
from condor_docker_net.schedulers.htcondor.hooks import ad, delayed_updates, site_hook
from condor_docker_net.schedulers.htcondor.scheduler import HTCondor
from condor_docker_net.settings import ads
from condor_docker_net.wire import protocol

fields = st.lists(st.binary().map(lambda data: data.replace(b"\0", b"")), min_size=1)


@given(fields)
def test_fields_arrive_as_they_were_sent(sent):
    message = protocol.encode(protocol.VERSION, *sent)
    assert protocol.body_length(message) == len(message) - protocol.HEADER_BYTES
    assert server.parse_request(message[protocol.HEADER_BYTES :]) == sent


@given(st.binary() | st.binary().map(lambda tail: b"1\0" + tail))
def test_any_bytes_are_a_request_or_refused(body):
    try:
        request = server.parse_request(body)
    except ValueError:
        return
    assert protocol.encode(protocol.VERSION, *request)[protocol.HEADER_BYTES :] == body


def test_the_wire_format_is_that_of_version_1():
    assert protocol.encode(protocol.VERSION, b"enter", b"job") == b"\0\0\0\x0c1\0enter\0job\0"
    with pytest.raises(ValueError, match="NUL"):
        protocol.encode(b"a\0b")


def test_a_client_that_hangs_up_first_does_not_escape_what_follows_the_reply():
    client, connection = socket.socketpair()
    connection.setblocking(False)
    client.sendall(protocol.encode(protocol.VERSION, b"enter"))
    followed = []

    async def handle(*_):
        client.close()
        return server.Reply(protocol.OK, after=lambda: followed.append(True))

    asyncio.run(
        server.Server(SimpleNamespace(by_supervisor={}, scheduler=HTCondor(None)), handle)._converse(connection)
    )
    assert followed


@given(st.text())
def test_any_text_is_one_word_on_one_chirp_line(text):
    line = delayed_updates.line("Name", ads.expression(text)).encode()
    assert line.count(b"\n") == 1
    assert len(line.replace(b"\\\\", b"").replace(b"\\ ", b"").split()) == 3


@given(st.binary() | st.from_regex(rb"[0-9.:a-f]{1,16} [0-9]{1,6} [a-z \n]{1,9}", fullmatch=True))
def test_a_chirp_configuration_cannot_smuggle_a_line(text):
    try:
        endpoint = chirp.parse_config(text)
    except Error:
        return
    assert endpoint.cookie.isalnum() and text.split()[2].decode() == endpoint.cookie


@given(st.text())
def test_a_hooks_quoted_text_is_one_string_attribute(text):
    parsed = ads.parse(f"Message = {ad.quote(text)}\n".encode())
    assert list(parsed) == ["Message"] and len(parsed["Message"]) == len(text)


@given(st.lists(st.text("ab '\t\"").map(str.encode)))
def test_hook_arguments_split_as_htcondor_quotes_them(words):
    assert site_hook.split_arguments(b" ".join(b"'" + w.replace(b"'", b"''") + b"'" for w in words)) == words


def test_a_hook_finds_the_universe_only_at_the_start_of_a_line():
    assert ad.passes_through(b'Cmd = "x"\njobuniverse = 12\n')
    assert not ad.passes_through(b'MyJobUniverse = 12\nArgs = "JobUniverse = 12"\nJobUniverse = 5\n')
