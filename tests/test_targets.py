"""Selection of the CPU target, with the host's features mocked."""

import pytest
from numpy._core import _multiarray_umath

from jitgemm import targets

ARM_LINUX_FEATURES = "+crc,+fp-armv8,+neon,-sve"


def clear_feature_caches():
    for function in (targets.get_llvm_features, targets.get_host_features, targets.get_active_target):
        function.cache_clear()


@pytest.fixture
def mock_host(monkeypatch):
    def set_features(llvm_features, numpy_features, numba_override=None):
        detected = {name: name in numpy_features for name in _multiarray_umath.__cpu_features__}
        monkeypatch.delenv("JITGEMM_CPU", raising=False)
        if numba_override is not None:
            monkeypatch.setenv("NUMBA_CPU_FEATURES", numba_override)
        monkeypatch.setattr(targets, "get_host_cpu_features", lambda: llvm_features)
        monkeypatch.setattr(_multiarray_umath, "__cpu_features__", detected)
        clear_feature_caches()

    yield set_features
    clear_feature_caches()


@pytest.mark.parametrize(
    ("llvm_features", "numpy_features", "expected_target", "expected_features"),
    [
        pytest.param("", ["ASIMD", "ASIMDDP"], "neon-dot", "+neon,+dotprod", id="apple-silicon"),
        pytest.param(
            ARM_LINUX_FEATURES, ["ASIMD", "ASIMDDP"], "neon-dot", f"{ARM_LINUX_FEATURES},+dotprod", id="arm-linux-dot"
        ),
        pytest.param(ARM_LINUX_FEATURES, ["ASIMD"], "neon", ARM_LINUX_FEATURES, id="arm-linux"),
        pytest.param("+neon,-dotprod", ["ASIMD", "ASIMDDP"], "neon", "+neon,-dotprod", id="disabled-by-llvm"),
        pytest.param("+avx2,+f16c,+fma,-avx512f", ["AVX2"], "avx2", "+avx2,+f16c,+fma,-avx512f", id="x86"),
        pytest.param("", [], "baseline", "", id="unknown"),
    ],
)
def test_host_features_select_the_target(mock_host, llvm_features, numpy_features, expected_target, expected_features):
    mock_host(llvm_features, numpy_features)
    assert targets.get_active_target().name == expected_target
    assert not targets.get_active_target().is_emulated
    assert targets.get_llvm_features() == expected_features


@pytest.mark.parametrize(("numba_override", "expected_target"), [("", "baseline"), ("+neon", "neon")])
def test_numba_cpu_features_overrides_detection(mock_host, numba_override, expected_target):
    mock_host(ARM_LINUX_FEATURES, ["ASIMD", "ASIMDDP"], numba_override)
    assert targets.get_active_target().name == expected_target
    assert targets.get_llvm_features() == numba_override
