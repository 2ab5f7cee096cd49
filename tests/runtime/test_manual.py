import re
import runpy
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    ("page", "holds"),
    [
        pytest.param("tuning", lambda names: names["kernel"].config["block"] in (256, 1024), marks=pytest.mark.slow),
        ("pytorch", lambda names: names["x"].grad.any()),
        ("shipping", lambda names: names["kernel"].binary.startswith(b"\x7fELF")),
    ],
)
def test_the_pages_code_runs(page, holds, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(encoding="utf-8"), re.DOTALL)
    (script := tmp_path / "page.py").write_text("\n".join(blocks), encoding="utf-8")
    assert holds(runpy.run_path(str(script)))
