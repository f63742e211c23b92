"""The table of CPU targets, from which every tile and block size derives, and host feature detection."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache

from llvmlite import binding
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

KIB = 1024
CACHE_LINE_BYTES = 64

# LLVM's name of an Arm feature, and NumPy's. LLVM detects neither on macOS, and no `dotprod` on Linux.
_ARM_FEATURES = {"neon": "ASIMD", "dotprod": "ASIMDDP"}


class DotInstruction(Enum):
    """An instruction that sums 2 or 4 adjacent products into each 32-bit lane. The value is its mnemonic."""

    PMADDWD = "pmaddwd"
    VPDPWSSD = "vpdpwssd"
    VPDPBUSD = "vpdpbusd"
    DPBF16PS = "dpbf16ps"
    NEON_DOT = "dot"  # sdot or udot


@dataclass(frozen=True)
class CpuTarget:
    """The properties of a processor family that determine the generated code."""

    name: str
    features: tuple[str, ...]  # required of the host, by LLVM's names
    vector_bytes: int
    register_count: int  # vector registers
    l2_bytes: int
    has_fma: bool = True
    has_float16_conversion: bool = True
    min_mask_lane_bytes: int = 0  # narrowest lane with a masked load; 0 if there are no masked loads
    has_int64_multiply: bool = False
    pair_dot: DotInstruction | None = None  # two int16 products per lane
    quad_dot: DotInstruction | None = None  # four 8-bit products per lane
    bfloat16_dot: DotInstruction | None = None  # two bfloat16 products per lane
    is_reference: bool = False  # plain products run on `kernels/reference.py`

    @property
    def is_emulated(self) -> bool:
        """Whether the host lacks one of `features`, so that generic IR must replace the target's instructions."""
        return not get_host_features().issuperset(self.features)

    def supports_mask(self, lane_bytes: int) -> bool:
        """Return whether a masked load of `lane_bytes`-wide lanes is cheap enough for an inner loop."""
        return 0 < self.min_mask_lane_bytes <= lane_bytes


def _extend_target(base: CpuTarget, name: str, feature: str, **instructions: DotInstruction) -> CpuTarget:
    return replace(base, name=name, features=(*base.features, feature), **instructions)  # type: ignore[arg-type]


_AVX2 = CpuTarget(
    "avx2",
    ("avx2", "fma", "f16c"),
    vector_bytes=32,
    register_count=16,
    l2_bytes=512 * KIB,
    min_mask_lane_bytes=4,
    pair_dot=DotInstruction.PMADDWD,
)
_AVX512 = CpuTarget(
    "avx512",
    ("avx512f", "avx512bw", "avx512dq", "avx512vl"),
    vector_bytes=64,
    register_count=32,
    l2_bytes=1024 * KIB,
    min_mask_lane_bytes=1,
    has_int64_multiply=True,
    pair_dot=DotInstruction.PMADDWD,
)
_VNNI_INSTRUCTIONS = {"pair_dot": DotInstruction.VPDPWSSD, "quad_dot": DotInstruction.VPDPBUSD}
_AVX512_VNNI = _extend_target(_AVX512, "avx512-vnni", "avx512vnni", **_VNNI_INSTRUCTIONS)
_NEON = CpuTarget("neon", ("neon",), vector_bytes=16, register_count=32, l2_bytes=1024 * KIB)
_BASELINE = CpuTarget(
    "baseline", (), vector_bytes=16, register_count=16, l2_bytes=256 * KIB, has_fma=False, has_float16_conversion=False
)

# In order of preference: the default is the first target whose features the host has.
CPU_TARGETS = {
    target.name: target
    for target in (
        _extend_target(_AVX512_VNNI, "avx512-bf16", "avx512bf16", bfloat16_dot=DotInstruction.DPBF16PS),
        _AVX512_VNNI,
        _AVX512,
        _extend_target(_AVX2, "avx2-vnni", "avxvnni", **_VNNI_INSTRUCTIONS),
        _AVX2,
        _extend_target(_NEON, "neon-dot", "dotprod", quad_dot=DotInstruction.NEON_DOT),
        _NEON,
        _BASELINE,
        replace(_BASELINE, name="reference", is_reference=True),
    )
}


def get_cpu_name() -> str:
    """Return LLVM's name of the CPU model to compile for."""
    return os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()


def get_host_cpu_features() -> str:
    """Return LLVM's detection, within the limits that Numba's environment variables set."""
    with suppress(RuntimeError):  # LLVM detects nothing on some systems
        features = binding.get_host_cpu_features()
        if os.environ.get("NUMBA_ENABLE_AVX") == "0":
            features.update({name: False for name in features if name.startswith("avx")})
        return features.flatten()
    return ""


@cache
def get_llvm_features() -> str:
    """Return the feature string for LLVM's target machine, such as "+neon,+dotprod".

    It is NUMBA_CPU_FEATURES if that is set, and otherwise the features that LLVM or NumPy detects.
    Kernels must be compiled with it: if LLVM does not recognize the CPU model, `sdot` and `udot` cannot be
    selected without "+dotprod".
    """
    if "NUMBA_CPU_FEATURES" in os.environ or os.environ.get("NUMBA_CPU_NAME") == "generic":
        return os.environ.get("NUMBA_CPU_FEATURES", "")
    features = [feature for feature in get_host_cpu_features().split(",") if feature]
    reported_names = {feature[1:] for feature in features}
    for llvm_name, numpy_name in _ARM_FEATURES.items():
        if llvm_name not in reported_names and _multiarray_umath.__cpu_features__[numpy_name]:
            features.append(f"+{llvm_name}")
    return ",".join(features)


@cache
def get_host_features() -> frozenset[str]:
    """Return the names of the features that `get_llvm_features` enables."""
    return frozenset(feature[1:] for feature in get_llvm_features().split(",") if feature.startswith("+"))


@cache
def get_active_target() -> CpuTarget:
    """Return the target that JITGEMM_CPU names or, by default, the best one that the host supports."""
    name = os.environ.get("JITGEMM_CPU")
    if not name:
        return next(target for target in CPU_TARGETS.values() if not target.is_emulated)
    if name not in CPU_TARGETS:
        raise ValueError(f"JITGEMM_CPU is {name!r}; choose one of {', '.join(CPU_TARGETS)}")
    return CPU_TARGETS[name]
