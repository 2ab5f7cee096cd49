"""The manual's examples run, and the names that it lists exist."""

import fnmatch
import re
import runpy
from pathlib import Path

import tilelang.language as T

MANUAL = (Path(__file__).parents[2] / "docs" / "language.md").read_text(encoding="utf-8")


def test_examples(tmp_path):
    path = tmp_path / "examples.py"
    path.write_text("\n".join(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)), encoding="utf-8")
    assert runpy.run_path(str(path))["y"].sum() == 3000


def test_listed_names():
    listed = " ".join(re.findall(r"\| `(.*)` \|", MANUAL.split("## Names")[1].split("## ")[0])).split()
    assert len(listed) > 100
    assert [pattern for pattern in listed if not fnmatch.filter(dir(T), pattern)] == []
