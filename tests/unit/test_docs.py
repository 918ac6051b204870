import runpy
from pathlib import Path


def test_the_dropins_and_the_docs_tables_match_their_declarations():
    generated = runpy.run_path(str(Path(__file__).parents[2] / "docs/generate.py"))["files"]()
    assert [path.name for path, text in generated.items() if path.read_text() != text] == [], "run make docs"
    assert not any("generate.py -->\n<!-- end" in text for text in generated.values())
