import json
import os
import subprocess
import sys

import pytest

from jitgemm.cli.main import main
from tests.support.process import PACKAGE_DIRECTORY

PROGRAM = """
import json, sys
import numpy as np
import sibling
from jitgemm.interop import ufunc_patch

a = np.ones((100, 3, 3))
print(json.dumps([__name__, sys.argv, (a @ a).sum(), len(ufunc_patch._sites)]))
sys.exit(7)
"""
ARGUMENTS = ["-m", "--help", "--", "--version", "two words"]


def run_command(directory, *arguments):
    environment = os.environ | {"PYTHONPATH": str(PACKAGE_DIRECTORY.parent)}
    command = [sys.executable, "-m", "jitgemm", "run", *arguments]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize(("subdirectory", "target"), [("scripts", ["scripts/program.py"]), ("", ["-m", "program"])])
def test_program_runs_patched_as_main_with_its_arguments(tmp_path, subdirectory, target):
    directory = tmp_path / subdirectory
    directory.mkdir(exist_ok=True)
    (directory / "program.py").write_text(PROGRAM)
    (directory / "sibling.py").touch()
    process = run_command(tmp_path, *target, *ARGUMENTS)
    assert (process.returncode, process.stderr) == (7, "")
    assert json.loads(process.stdout) == ["__main__", [str(directory / "program.py"), *ARGUMENTS], 2700, 1]


def test_exception_prints_the_traceback_of_the_program_only(tmp_path):
    script = tmp_path / "program.py"
    script.write_text("raise ValueError('from the program')")
    process = run_command(tmp_path, "program.py")
    expected = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (1, expected.stderr)


def test_missing_module_is_named(tmp_path):
    process = run_command(tmp_path, "-m", "absent")
    assert (process.returncode, process.stderr) == (1, "ImportError: No module named absent\n")


@pytest.mark.parametrize(
    ("arguments", "cause"), [([], "expected a script"), (["-m"], "module name"), (["absent.py"], "absent.py")]
)
def test_missing_program_prints_one_line(capsys, arguments, cause):
    assert main(["run", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("jitgemm run: error: ")
    assert cause in line
