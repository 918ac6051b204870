import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "condor_docker_net"
# Each may import from those in earlier rows, and from none in its own.
LAYERS = [
    {"hooks", "errors", "values", "structure", "__init__"},
    {"paths", "system", "bpf", "status", "admin_hooks", "devices"},
    {"cgroups", "condor", "network", "tracking"},
    {"accounting"},
    {"ingest", "daemon"},
    {"install"},
    {"cli"},
]


def imported_rooms(path):
    depth = len(path.relative_to(PACKAGE).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == depth:
            names = [node.module.partition(".")[0]] if node.module else [alias.name for alias in node.names]
            yield from (name.replace("__version__", "__init__") for name in names)
        elif isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            assert "condor_docker_net" not in ast.unparse(node), f"{path}: import relatively"


def test_imports_point_one_way():
    layer = {room: number for number, rooms in enumerate(LAYERS) for room in rooms}
    edges = {
        (path.relative_to(PACKAGE).parts[0].removesuffix(".py"), room)
        for path in PACKAGE.rglob("*.py")
        for room in imported_rooms(path)
    }
    assert ("daemon", "network") in edges
    assert [(user, used) for user, used in sorted(edges) if layer[used] >= layer[user]] == []


@pytest.mark.parametrize("hook", ["prepare", "wrapper", "finish", "docker"])
def test_a_hook_imports_next_to_nothing(hook):
    """Every job pays for these. The interpreter is started as `setup` has it started."""
    script = (
        f"import sys; before = set(sys.modules); sys.path.append({str(PACKAGE)!r}); import hooks.{hook}"
        + ", hooks.namespace" * (hook == "wrapper")
        + "; print(*set(sys.modules) - before)"
    )
    loaded = subprocess.run([sys.executable, "-IS", "-c", script], capture_output=True, text=True, check=True).stdout
    others = {name for name in loaded.split() if not name.startswith("hooks")}
    assert "_socket" in others and others <= {"_socket", "_ctypes", "errno", "time"}
