"""The kernel variants. A new one is a `KernelVariant` in a file of its own, and an entry in `VARIANTS`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from jitgemm.kernels.key import KernelKey
from jitgemm.kernels.prepacked import PanelFormat
from jitgemm.kernels.variants.dense import KernelVariant
from jitgemm.kernels.variants.int8_activations import Int8ActivationKernel
from jitgemm.kernels.variants.quantized import QuantizedKernel
from jitgemm.kernels.variants.weight_only import WeightOnlyKernel
from jitgemm.targets import CpuTarget

VARIANTS: tuple[type[KernelVariant], ...] = (QuantizedKernel, Int8ActivationKernel, WeightOnlyKernel, KernelVariant)


def select_variant(key: KernelKey) -> KernelVariant:
    return next(variant(key) for variant in VARIANTS if variant.supports(key))


def choose_panel_format(target: CpuTarget, dtype: np.dtype, is_small: bool) -> tuple[PanelFormat, KernelKey]:
    """Return the lossless format for weights of `dtype`, and the key of the product that it is laid out for."""
    is_byte = dtype.kind in "iu" and dtype.itemsize == 1
    key = KernelKey(
        target, dtype, dtype, dtype, dtype, has_zero_points=is_byte, b_format=PanelFormat(dtype, 1, is_small)
    )
    return PanelFormat(dtype, select_variant(key).arithmetic.k_pack, is_small), key


def list_format_variants(key: KernelKey) -> list[KernelKey]:
    """Return the keys that differ from `key` only by the values in a prepacked B."""
    if key.b_format is None or key.b != np.int8:
        return [key]
    return [replace(key, b_format=choose_panel_format(key.target, key.b, is_small)[0]) for is_small in (False, True)]
