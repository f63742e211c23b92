"""At ten times the size, time should grow with the FLOP count, and memory beyond the result should be constant."""

import pickle
import subprocess
import sys

import pytest

from jitgemm.bench.operands import Operand
from jitgemm.bench.operations import MatMul
from jitgemm.bench.workloads import make_batched_square, make_matmul

MAX_EXTRA_BYTES = 64e6
WORKLOADS = {
    "batch": lambda scale: make_batched_square(8000 * scale, 16),
    "broadcast": lambda scale: make_matmul((20 * scale, 1, 32, 32), (1, 100, 32, 32)),
    "rows": lambda scale: make_matmul((2000 * scale, 1000), (1000, 500)),
    "columns": lambda scale: make_matmul((500, 1000), (1000, 2000 * scale), b_layout="transposed"),
    "large-k": lambda scale: make_matmul((200, 12_000 * scale), (12_000 * scale, 200), "float16"),
    "converted": lambda scale: MatMul(Operand((3000 * scale, 1000), "int16", "stepped"), Operand((1000, 200))),
}

# Runs in a new process, which has no scratch buffers and no freed memory that an allocation could reuse.
PEAK_MEMORY_SCRIPT = """
import pickle, re, sys
from pathlib import Path
import jitgemm

def get_peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

a, b = pickle.load(sys.stdin.buffer).make_arguments()
jitgemm.plan(a, b)
Path("/proc/self/clear_refs").write_text("5")  # resets the peak
before = get_peak_bytes()
result = jitgemm.batch_matmul(a, b)
print(get_peak_bytes() - before - result.nbytes)
"""


@pytest.mark.parametrize("scale", [1, 10])
@pytest.mark.parametrize("name", WORKLOADS)
def test_growth(measure_workload, report_value, name, scale):
    workload = WORKLOADS[name](scale)
    measure_workload(workload, f"growth: {WORKLOADS[name](1)}")
    if sys.platform == "linux":
        extra_bytes = max(
            0, int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT], input=pickle.dumps(workload)))
        )
        report_value("memory beyond the result", extra_bytes / 1e6, "MB")
        assert extra_bytes < MAX_EXTRA_BYTES
