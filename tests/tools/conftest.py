import os
import subprocess
import sys
import sysconfig
import textwrap
import venv
from pathlib import Path
from typing import NamedTuple

import pytest

from tilelang_core.tools import command

REPOSITORY = Path(__file__).parents[2]


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command line in this process, from an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))

    def run(line):
        name, *words = line.split()
        with pytest.raises(SystemExit) as ended:
            {"tilelang": command.main, "tilelang-compile": command.compile_main}[name](words)
        return Outcome(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def write(tmp_path):
    """Writes a Python file that has the usual imports."""

    def write(text, name="k.py"):
        (tmp_path / name).write_text("import tilelang\nimport tilelang.language as T\n" + textwrap.dedent(text))
        return tmp_path / name

    return write


class Environment:
    """A virtual environment with none of our distributions. It borrows the third-party ones, so it needs no index."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, self.bin = folder, folder / "bin"
        self.packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if not entry.name.lstrip("_").startswith(("tile", "editable_", "pycache")) and entry.suffix != ".pth":
                (self.packages / entry.name).symlink_to(entry)

    def run(self, program, *words):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(
            [self.bin / program, *words], cwd=self.folder, env=variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def install(self, *projects):
        offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--disable-pip-version-check"]
        self.run("python", "-m", "pip", "install", *offline, *projects)


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    """With the core and the conformance suite installed from wheels, and no plugin."""
    environment = Environment(tmp_path_factory.mktemp("environment"))
    environment.install(REPOSITORY, REPOSITORY / "conformance")
    return environment
