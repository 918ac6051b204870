import re
import runpy
from pathlib import Path

from condor_docker_net.core.spec import Phase

PACKAGE = Path(__file__).parents[2] / "condor_docker_net"


def test_the_dropins_and_the_docs_tables_match_their_declarations():
    generated = runpy.run_path(str(Path(__file__).parents[2] / "docs/generate.py"))["files"]()
    assert [path.name for path, text in generated.items() if path.read_text() != text] == [], "run make docs"
    assert not any("generate.py -->\n<!-- end" in text for text in generated.values())


def test_the_design_names_the_codes_files_phases_and_locks():
    text = (PACKAGE.with_name("docs") / "design.md").read_text()
    named = re.findall(r"`([\w/]+\.py)`", text)
    assert (
        named and [name for name in named if not any((top / name).exists() for top in (PACKAGE, PACKAGE.parent))] == []
    )
    assert re.findall(r"^\| `([A-Z]+)` \|", text.partition("## A run's phases")[2], re.M) == [p.name for p in Phase]
    locks = [
        f"{re.findall(r'^class (.*?)[(:]', source[: match.start()], re.M)[-1]}.{match[1]}"
        for source in (path.read_text() for path in PACKAGE.rglob("*.py"))
        for match in re.finditer(r"(\w+) = asyncio\.Lock\(\)", source)
    ]
    assert sorted(re.findall(r"^\| `(\w+\.\w*lock)` \|", text, re.M)) == sorted(locks)
