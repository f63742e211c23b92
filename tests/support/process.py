"""Runs a function in a new interpreter, to test behaviour that occurs once per process."""

import inspect
import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import jitgemm
from jitgemm.jit.cache import get_cache_directory

PACKAGE_DIRECTORY = Path(jitgemm.__file__).parent
_TIMEOUT_SECONDS = 600  # reached only if the subprocess hangs
# Numba prints these when a process that has used TBB forks. jitgemm's calls in the child do not use it.
_NUMBA_FORK_WARNINGS = re.compile(
    r"(Unable to join threads to shut down before fork|Numba: Attempted to fork from a non-).*\n"
)
_THREAD_VARIABLES = "NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "NUMBA_THREADING_LAYER"


def start_subprocess(function, *args, **environment):
    """Start `function(*args)`, which must do its own imports. `args` are passed by `repr`; None unsets a variable."""
    source = textwrap.dedent(inspect.getsource(function))
    script = f"{source}\nresult = {function.__name__}(*{args!r})\nimport json\nprint(json.dumps(result))"
    defaults = {
        **dict.fromkeys(_THREAD_VARIABLES),
        "JITGEMM_CACHE_DIR": get_cache_directory(),
        "PYTHONPATH": os.pathsep.join([str(PACKAGE_DIRECTORY.parent), str(Path(__file__).parents[2])]),
    }
    variables = {name: str(value) for name, value in (os.environ | defaults | environment).items() if value is not None}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-P", "-c", script], env=variables, text=True, **pipes)


def wait_for_result(process):
    """Return the function's result. The process must exit with status 0 and an empty stderr."""
    try:
        output, errors = (_NUMBA_FORK_WARNINGS.sub("", text) for text in process.communicate(timeout=_TIMEOUT_SECONDS))
    finally:
        process.kill()
    assert (process.returncode, errors) == (0, ""), errors
    return json.loads(output)


def run_in_subprocess(function, *args, **environment):
    return wait_for_result(start_subprocess(function, *args, **environment))
