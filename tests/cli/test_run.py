import json
import multiprocessing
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
from jitgemm.interop.numpy import patch as numpy_patch

a = np.ones((100, 3, 3))
print(json.dumps([__name__, sys.argv, (a @ a).sum(), len(numpy_patch._sites)]))
sys.exit(7)
"""
ARGUMENTS = ["-m", "--help", "--", "--version", "two words"]


def run_command(directory, *arguments):
    return run_python(directory, "-m", "jitgemm", "run", *arguments)


def run_python(directory, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(PACKAGE_DIRECTORY.parent), str(directory / "site")])}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize(("subdirectory", "target"), [("scripts", ["scripts/program.py"]), ("", ["-m", "program"])])
def test_program_runs_patched_as_main_with_its_arguments(tmp_path, subdirectory, target):
    directory = tmp_path / subdirectory
    directory.mkdir(exist_ok=True)
    (directory / "program.py").write_text(PROGRAM)
    (directory / "sibling.py").touch()
    process = run_command(tmp_path, *target, *ARGUMENTS)
    assert (process.returncode, process.stderr) == (7, "")
    program_name = target[0] if subdirectory else str(directory / "program.py")
    assert json.loads(process.stdout) == ["__main__", [program_name, *ARGUMENTS], 2700, 1]


DIFFERENTIAL_PROGRAMS = {
    "unclosed file": """
file = open("output.txt", "w")
def write_lines():
    for index in range(100):
        print(index, file=file)
write_lines()
""",
    "queued tasks": """
from concurrent.futures import ProcessPoolExecutor
def append_line(index):
    with open("output.txt", "a") as file:
        print(index, file=file)
if __name__ == "__main__":
    executor = ProcessPoolExecutor(1)
    for index in range(5):
        executor.submit(append_line, index)
""",
    "late pickling": """
import atexit, pickle, threading
class Point:
    pass
def print_pickle():
    threading.main_thread().join() if threading.current_thread().name == "late" else None
    print(pickle.dumps(Point()))
atexit.register(print_pickle)
threading.Thread(target=print_pickle, name="late").start()
""",
    "exception": "raise ValueError('from the program')",
    "interrupt": "raise KeyboardInterrupt",
    "introspection": """
import inspect, os, sys
print(sys.argv, sys.orig_argv, sys.path, sys.flags, os.environ["PYTHONPATH"], sorted(globals()), __file__)
print(len(inspect.stack()), sys.modules["sitecustomize"].IS_USERS)
""",
}


@pytest.mark.parametrize("target", [["program.py"], ["-m", "program"]])
@pytest.mark.parametrize("name", DIFFERENTIAL_PROGRAMS)
def test_program_behaves_as_under_python(tmp_path, name, target):
    (tmp_path / "program.py").write_text(
        "import numpy" * (name != "introspection") + "\n" + DIFFERENTIAL_PROGRAMS[name]
    )
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("IS_USERS = True")
    outcomes = []
    for run in (run_python, run_command):
        (tmp_path / "output.txt").write_text("")
        process = run(tmp_path, *target, "argument")
        outcomes.append((process.returncode, process.stdout, process.stderr, (tmp_path / "output.txt").read_text()))
    assert any(outcomes[0])
    assert outcomes[1] == outcomes[0]


@pytest.mark.parametrize("flags", [["-I"], ["-X", "int_max_str_digits=5000", "-X", "dev"]])
def test_interpreter_flags_reach_the_program(tmp_path, flags):
    (tmp_path / "program.py").write_text(
        "import sys; print(sys.flags.safe_path, sys.flags.no_user_site, sorted(sys._xoptions.items()))"
    )
    # -I ignores PYTHONPATH, through which the other tests find the package.
    launcher = f"import sys; sys.path.insert(0, {str(PACKAGE_DIRECTORY.parent)!r}); import jitgemm.__main__"
    process = run_python(tmp_path, *flags, "-c", launcher, "run", "program.py")
    assert (process.stdout, process.stderr) == (run_python(tmp_path, *flags, "program.py").stdout, "")


def test_missing_module_is_named(tmp_path):
    process = run_command(tmp_path, "-m", "absent")
    assert (process.returncode, process.stderr) == (1, f"{sys.executable}: No module named absent\n")


@pytest.mark.parametrize(
    ("arguments", "cause"), [([], "expected a script"), (["-m"], "module name"), (["absent.py"], "absent.py")]
)
def test_missing_program_prints_one_line(capsys, arguments, cause):
    assert main(["run", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("jitgemm run: error: ")
    assert cause in line


def test_filled_cache_imports_no_numba(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "2")  # more threads may run on Numba's pool
    (tmp_path / "program.py").write_text(
        "import sys, numpy\na = numpy.ones((100, 3, 3))\nprint((a @ a).sum(), *sys.modules)"
    )
    run_command(tmp_path, "program.py")
    total, *module_names = run_command(tmp_path, "program.py").stdout.split()
    assert total == "2700.0"
    assert "jitgemm.dispatch.gemm.site" in module_names
    assert {"numba", "ml_dtypes", "onnx", "opt_einsum", "rich"} & set(module_names) == set()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudoterminal")
def test_terminal_gets_one_notice_of_compilation(tmp_path):
    (tmp_path / "program.py").write_text("import numpy\nimport sys\nprint('done', file=sys.stderr)")
    environment = os.environ | {"PYTHONPATH": str(PACKAGE_DIRECTORY.parent), "JITGEMM_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "jitgemm", "run", "program.py"]
    for expected in (["jitgemm: compiling kernels that are not in the cache yet", "done"], ["done"]):
        primary_descriptor, secondary_descriptor = os.openpty()
        with open(primary_descriptor, "rb", 0) as primary, open(secondary_descriptor, "wb", 0) as secondary:
            subprocess.run(command, cwd=tmp_path, env=environment, stderr=secondary, check=True, timeout=600)
            output = b""
            while b"done" not in output:
                output += primary.read(4096)
        assert output.decode().splitlines() == expected


WORKER_PROGRAM = """
import multiprocessing, subprocess, sys
import numpy as np

def is_patched():
    return not isinstance(sys.modules["numpy.linalg._linalg"]._umath_linalg, type(sys))

if __name__ == "__main__":
    for method in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.apply(is_patched), flush=True)
    subprocess.run([sys.executable, "-c", "import program; print(program.is_patched())"])
"""


def test_workers_are_patched_and_other_programs_are_not(tmp_path):
    (tmp_path / "program.py").write_text(WORKER_PROGRAM)
    process = run_command(tmp_path, "program.py")
    assert process.stdout.split() == ["True"] * len(multiprocessing.get_all_start_methods()) + ["False"], process.stderr
