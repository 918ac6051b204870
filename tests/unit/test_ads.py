import pytest
from hypothesis import given
from hypothesis import strategies as st

from condor_docker_net import attributes
from condor_docker_net.cli import table
from condor_docker_net.errors import BadRequest
from condor_docker_net.schedulers.htcondor import postcmd
from condor_docker_net.schedulers.htcondor.hooks.site_hook import split_arguments
from condor_docker_net.schedulers.htcondor.request import read as read_request
from condor_docker_net.settings import ads
from condor_docker_net.values import Job, Record, Usage

SLOT = ads.parse(b'Name = "slot1@node"\nCpus = 4\n')


def record(**usage):
    return Record("id", Job("ap#1.0#5", 1, 0, 2), 1000, 1.0, 2.0, usage=Usage(**usage))


def test_what_was_not_measured_is_undefined_and_leaves_htcondors_own_figure():
    values = attributes.for_job_ad(record(write_bytes=2048), Usage(network_in=7, write_bytes=1), {}, fallback=False)
    assert (values["NetworkIn"], values["CumulativeNetworkIn"], values["CumulativeNetworkOut"]) == (None, 7, None)
    assert (values["CumulativeBlkioWriteBytes"], values["BlockWriteKbytes"]) == (2049, 2)
    assert "NetworkInputMb" not in values and list(values)[-1] == "DockerNetState"


def test_an_unreadable_attribute_costs_only_itself():
    ad = ads.parse(
        b'ClusterId = 3\nBad = ((\nOwner = "a\xff"\nCumulativeNetworkIn = 1 + 1\nChirpCumulativeNetworkOut = 9'
    )
    request = read_request(SLOT, ad)
    assert (request.job.cluster, request.job.cpus, request.job.owner[0]) == (3, 4, "a")
    assert request.earlier == Usage(network_out=9)


@given(st.sampled_from(["Owner", "ClusterId", "CumulativeNetworkIn", "PostCmd", "PostArguments"]), st.binary())
def test_no_value_breaks_the_reading_of_an_ad(name, value):
    for text in (value, b'"' + value + b'"'):
        ad = ads.parse(b'ProcId = 5\nPostCmd = "x"\n' + name.encode() + b" = " + text.replace(b"\n", b""))
        assert read_request(SLOT, ad).job.proc == 5
        assert ads.parse(postcmd.changes(ad, allowed=True)[0].encode())["PostCmd"] == "/bin/sh"


def test_a_users_commands_are_cleared_unless_the_site_allows_them():
    ad = ads.parse(b'PreCmd = "a"\nPostCmd = "b c"\nPostArgs = "x y\'"\nPostEnv = "A=1"\nSuccessPostExitCode = 1\n')
    text, gaps = postcmd.changes(ad, allowed=False)
    assert {f"{name} = undefined" for name in ad} <= set(text.splitlines()) and not gaps
    text, gaps = postcmd.changes(ad, allowed=True)
    assert "undefined" not in text and len(gaps) == 2
    assert split_arguments(ads.parse(text.encode())["PostArguments"].encode())[-3:] == [b"b c", b"x", b"y'"]


def test_too_many_services_are_the_jobs_own_fault():
    with pytest.raises(BadRequest, match="ContainerServiceNames lists 17"):
        read_request(SLOT, ads.parse(b'ContainerServiceNames = "' + b"a," * 17 + b'"'))


def test_sizes_for_people():
    assert [table.size(n) for n in (None, 0, 999, 999_950, 50_050_000)] == ["-", "0 B", "999 B", "1.0 MB", "50.0 MB"]
