"""The import rules of docs/design.md."""

import ast
import graphlib
import re
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from condor_docker_net.install import files

PACKAGE = Path(__file__).parents[2] / "condor_docker_net"
SOURCES = sorted(PACKAGE.rglob("*.py"))
# A room imports only from later rows, and from none in its own.
ROWS = [
    {"cli"},
    {"install"},
    {"daemon", "access_point", "tracking"},
    {"schedulers/htcondor", "schedulers/gridengine", "schedulers"},
    {"core/parts"},
    {"core"},
    {"network", "cgroups", "docker", "accounting", "devices", "settings", "admin_hooks"},
    {"launcher", "paths", "attributes"},
    {"kernel", "wire"},
    {"errors", "logs", "values", "__init__"},
]
LIBRARIES = {
    "classad2": {"settings", "schedulers/htcondor"},
    "htcondor2": {"settings", "schedulers/htcondor"},
    "docker": {"docker"},
    "tornado": {"docker"},
    "pyroute2": {"network"},
    "rich": {"cli"},
}


def imports(path):
    """Yields the path of each of our modules that a file imports, and the name of each other library."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]
        elif isinstance(node, ast.ImportFrom):
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                places = (base / alias.name, base)
                yield next(f for p in places for f in (p / "__init__.py", p.with_suffix(".py")) if f.is_file())


def room(path):
    parts = path.relative_to(PACKAGE).with_suffix("").parts
    return "/".join(parts[:2]) if any("/".join(parts[:2]) in row for row in ROWS) else parts[0]


OURS = [(path, used) for path in SOURCES for used in imports(path) if isinstance(used, Path)]
OTHERS = [(path, used) for path in SOURCES for used in imports(path) if isinstance(used, str)]


def test_imports_point_one_way():
    row = {name: number for number, names in enumerate(ROWS) for name in names}
    edges = {(room(user), room(used)) for user, used in OURS if room(user) != room(used)}
    assert {("daemon", "network"), ("core/parts", "core"), ("schedulers/htcondor", "core/parts")} <= edges
    assert [(user, used) for user, used in sorted(edges) if row[used] <= row[user]] == []
    assert "condor_docker_net" not in {name for _, name in OTHERS}, "import relatively"


def circle(edges):
    """Returns the first circle among the files and subfolders of any one folder."""
    graph = defaultdict(set)
    for user, used in edges:
        for depth, (one, other) in enumerate(zip(user.parts, used.parts, strict=False)):
            if one != other:
                graph[Path(*user.parts[: depth + 1])].add(Path(*used.parts[: depth + 1]))
                break
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_no_files_or_subfolders_of_a_folder_import_each_other_in_a_circle():
    assert circle(OURS) is None
    assert circle([*OURS, (PACKAGE / "core/node.py", PACKAGE / "core/parts/link.py")])


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_library_stays_in_its_rooms(library):
    assert set() < {room(path) for path, name in OTHERS if name == library} <= LIBRARIES[library]


def test_the_launcher_needs_only_the_protocol_and_the_kernel():
    assert {room(used) for user, used in OURS if room(user) == "launcher"} == {"launcher", "wire", "kernel"}


def test_the_core_does_not_know_a_job_by_cluster_and_proc():
    assert [
        path.name for path in (PACKAGE / "core").rglob("*.py") if re.search(r"\.(cluster|proc)\b", path.read_text())
    ] == []


def test_what_setup_copies_out_needs_only_the_standard_library():
    copied = {path for pattern in files.COPIED for path in PACKAGE.glob(pattern)}
    assert {used for user, used in OURS if user in copied} <= copied
    assert {path.name for path, name in OTHERS if path in copied and name not in sys.stdlib_module_names} == set()


def test_only_the_installer_knows_grid_engine_and_the_daemon_knows_no_scheduler():
    users = {name: {room(user) for user, used in OURS if room(used) == name} - {name} for name in ROWS[3]}
    assert users["schedulers/gridengine"] == {"install"}
    assert "daemon" not in users["schedulers/htcondor"]
