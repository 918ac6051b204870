import random
import re
import struct
import subprocess
from pathlib import Path

import pytest

from condor_docker_net.launcher import build, ssh, twin
from condor_docker_net.wire import protocol, steps

ODD_FIELDS = [b"", b"0", b"00", b"01", b"1", b"2", b"3", b"-1", b"+1", b" 1", b"1x", b"steps", b"\xff", b"9" * 30]
ODD_FIELDS += [b"%d" % (2**bits + more) for bits in (31, 32, 63, 64) for more in (-1, 0, 1, 2)]


def test_it_compiles_without_a_warning_and_needs_no_loader(tmp_path):
    (program := tmp_path / "enter").write_bytes(build.compile_launcher("-Werror"))
    assert "INTERP" not in subprocess.check_output(["readelf", "-l", program], text=True)


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CC", "/no/such/cc")
    with pytest.raises(build.CannotCompile, match="/no/such/cc: No such file"):
        build.compile_launcher()


def test_both_launchers_have_just_the_steps_that_are_described():
    in_c = set(re.findall(r'IS\("([a-z-]+)"', (build.FOLDER / "launcher.c").read_text()))
    in_python = {name.replace("_", "-") for name in vars(twin.Twin) if not name.startswith("_")} - {"relay", "perform"}
    described = set(re.findall(r"(?:^    |(?<=[A-Z]), )([a-z-]+)\b(?= [A-Z]|  )", steps.__doc__, re.MULTILINE))
    assert in_c == in_python | {"try"} == described


def expected(body):
    def shown(words):
        return "".join("x" + word.hex() for word in words)

    if not body.endswith(b"\0"):
        return "malformed"
    word, *fields = body[:-1].split(b"\0")
    if word != b"steps":
        return "refused " + shown([word, *fields][-1:])
    text = ""
    while fields:
        count, *fields = fields
        if not count.isdigit() or not 1 <= int(count) <= len(fields):
            return "malformed"
        text, fields = text + f"/{int(count)}" + shown(fields[: int(count)]), fields[int(count) :]
    return text


def bodies(count):
    """Good replies, most with a few fields or bytes changed."""
    chance = random.Random(1)
    for _ in range(count):
        plan = [chance.choices(ODD_FIELDS, k=chance.randint(1, 12)) for _ in range(chance.randint(0, 4))]
        fields = [protocol.STEPS, *protocol.join_steps(plan)]
        assert protocol.split_steps(fields[1:]) == plan
        for _ in range(chance.randint(0, 2)):
            start = chance.randrange(len(fields) + 1)
            fields[start : start + chance.randint(0, 2)] = chance.choices(ODD_FIELDS, k=chance.randint(0, 2))
        body = bytearray(protocol.encode(*fields)[protocol.HEADER_BYTES :])
        if chance.random() < 0.3:
            start = chance.randrange(len(body) + 1)
            body[start : start + chance.randint(0, 50)] = chance.randbytes(chance.randint(0, 3))
        yield bytes(body)


def test_the_reply_parser_reads_any_bytes_rightly_under_the_sanitizers(tmp_path):
    sources = [Path(__file__).with_name("fuzz_reply.c"), build.FOLDER / "reply.c"]
    flags = ["-g", "-O1", "-Wall", "-Wextra", "-Werror", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    subprocess.run(["cc", *flags, "-no-pie", f"-I{build.FOLDER}", "-o", tmp_path / "fuzz", *sources], check=True)
    cases = list(bodies(50_000))
    stream = b"".join(struct.pack("=I", len(body)) + body for body in cases)
    # Some compilers' AddressSanitizer cannot start where addresses are as random as newer kernels make them.
    done = subprocess.run(["setarch", "-R", tmp_path / "fuzz"], input=stream, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    results = done.stdout.decode().splitlines()
    assert [body for body, result in zip(cases, results, strict=True) if result != expected(body)] == []
    assert all(sum(result.startswith(kind) for result in results) > 1000 for kind in ("/", "refused", "malformed"))


def test_ssh_includes_are_found_however_they_are_written(tmp_path):
    (tmp_path / "d").mkdir()
    texts = {
        "ssh_config": f'include=d/*.conf\r\n  INCLUDE "{tmp_path}/with space" absent # other\n#Include x\nInclude "',
        "d/a.conf": "Include d/a.conf nested secret d",
        **dict.fromkeys(("with space", "nested", "secret", "other", "x"), "Port 1"),
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o600 if name == "secret" else 0o644)
    wanted = {str(tmp_path / name): texts[name].encode() for name in ("d/a.conf", "with space", "nested")}
    assert ssh.included_files(str(tmp_path / "ssh_config")) == wanted
