"""Every workload in `FAMILIES`, with jitgemm and with every installed baseline library."""

import pytest

from jitgemm.bench.libraries import JITGEMM, get_installed_baselines
from jitgemm.bench.workloads import FAMILIES

WORKLOADS = {f"{family}{i + 1}": x for family, workloads in FAMILIES.items() for i, x in enumerate(workloads)}


@pytest.mark.parametrize("library", [JITGEMM, *get_installed_baselines()])
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(measure_workload, name, library):
    measure_workload(WORKLOADS[name], f"{name}: {WORKLOADS[name]}", library)
