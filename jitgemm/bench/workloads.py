"""The table of workloads, by family. `jitgemm bench` runs the first of each family by default."""

from __future__ import annotations

from jitgemm.bench.operands import Operand
from jitgemm.bench.operations import Einsum, Gram, Layer, MatMul, MatMulInteger, QLinearMatMul, Workload
from jitgemm.bench.programs import Attention, Congruence, Contraction, GatherMatMul, GroupedMatMul, WeightOnlyMatMul
from jitgemm.bench.small_matrices import ELEMENT_STIFFNESS, KALMAN_STEP, Linalg, Vectorized
from jitgemm.bench.varying_shapes import GrowingCache, RandomShapes
from jitgemm.spec.dtypes import Activation
from jitgemm.spec.shapes import Shape


def make_matmul(a: Shape, b: Shape, dtype: str = "float32", a_layout: str = "contiguous", b_layout: str = "") -> MatMul:
    """Return the workload `a @ b`. `b_layout` defaults to `a_layout`."""
    return MatMul(Operand(a, dtype, a_layout), Operand(b, dtype, b_layout or a_layout))


def make_batched_square(batch_size: int, size: int, dtype: str = "float32", layout: str = "contiguous") -> MatMul:
    return make_matmul((batch_size, size, size), (batch_size, size, size), dtype, layout)


def make_square(size: int, dtype: str = "float32") -> MatMul:
    return make_matmul((size, size), (size, size), dtype)


def _make_layer(m: int, k: int, n: int, activation: Activation = "relu", residual: bool = False) -> Layer:
    return Layer(Operand((m, k)), Operand((k, n), layout="transposed"), activation, residual)


def _make_einsum(subscripts: str, a: Shape, b: Shape, dtype: str = "float64") -> Einsum:
    return Einsum(Operand(a, dtype), Operand(b, dtype), subscripts)


def _make_gram(shape: Shape, dtype: str = "float32", layout: str = "contiguous") -> Gram:
    return Gram(Operand(shape, dtype, layout), Operand((*shape[:-2], shape[-1], shape[-2]), dtype))


def _make_contraction(subscripts: str, *shapes: Shape) -> Contraction:
    return Contraction(subscripts, tuple(Operand(shape, "float64") for shape in shapes))


PRODUCT_FAMILIES: dict[str, list[Workload]] = {
    "tiny": [
        make_batched_square(40_000, 4),
        make_batched_square(60_000, 3, "float64"),
        make_matmul((25_000, 6, 6), (25_000, 6, 1), "float64"),
        make_matmul((15_000, 5, 7), (15_000, 7, 2), b_layout="transposed"),
    ],
    "small": [
        make_batched_square(2000, 16),
        make_batched_square(1500, 19, "float64"),
        make_matmul((600, 30, 13), (600, 13, 27), "float64", "transposed", "contiguous"),
        make_batched_square(150, 60),
    ],
    "attention": [
        make_matmul((2, 12, 128, 64), (2, 12, 64, 128), "float32", "heads", "keys"),
        make_matmul((2, 12, 128, 128), (2, 12, 128, 64), b_layout="heads"),
        make_matmul((4, 8, 1, 96), (4, 8, 96, 700), "float32", "heads", "keys"),
        make_matmul((4, 8, 1, 700), (4, 8, 700, 96), b_layout="heads"),
    ],
    "broadcast": [
        make_matmul((24, 24), (900, 24, 28)),
        make_matmul((12_000, 7, 6), (6, 6), "float64"),
        make_matmul((100, 1, 8, 5), (1, 90, 5, 8), "float64"),
        make_matmul((200, 50, 64), (64, 40)),
    ],
    "skinny": [
        make_matmul((8, 1200), (1200, 1800)),
        make_matmul((2000, 1500), (1500,)),
        make_matmul((250_000, 3), (3, 3), "float64"),
        make_matmul((10, 150_000), (150_000, 10), "float64", "transposed", "contiguous"),
    ],
    "large": [
        make_square(768),
        make_square(1000, "float64"),
        make_matmul((257, 331), (331, 199), b_layout="transposed"),
        make_matmul((1536, 512), (512, 1280)),
    ],
    "strided": [
        make_batched_square(30_000, 4, "float64", "batch-last"),
        make_batched_square(1000, 20, "float32", "stepped"),
        make_batched_square(10_000, 6, "float32", "sliced"),
        make_batched_square(2000, 14, "float64", "fortran"),
    ],
    "single": [
        make_square(16, "float64"),
        make_square(4),
        make_matmul((20, 9), (9, 30)),
        make_square(80, "float64"),
    ],
    "half": [
        make_batched_square(400, 32, "float16"),
        make_square(320, "float16"),
        make_square(448, "bfloat16"),
        make_matmul((2, 1024), (1024, 1024), "bfloat16", b_layout="transposed"),
    ],
    "integer": [
        make_square(256, "int32"),
        make_square(300, "int16"),
        make_batched_square(12_000, 6, "int64"),
        make_square(400, "bool"),
    ],
    "complex": [
        make_batched_square(2000, 12, "complex64"),
        make_batched_square(100_000, 2, "complex128"),
        make_square(360, "complex128"),
        MatMul(Operand((300, 300)), Operand((300, 300), "complex64")),
    ],
    "quantized": [
        MatMulInteger(Operand((128, 768), "uint8"), Operand((768, 768), "int8")),
        MatMulInteger(Operand((120, 64, 48), "int8"), Operand((120, 48, 64), "int8")),
        QLinearMatMul(Operand((1, 1024), "uint8"), Operand((1024, 2048), "uint8")),
        QLinearMatMul(Operand((200, 384), "uint8"), Operand((384, 1536), "int8"), per_channel=True),
    ],
    "layer": [
        _make_layer(8, 512, 512),
        _make_layer(1, 64, 96),
        _make_layer(128, 384, 1536, "gelu"),
        _make_layer(256, 128, 128, residual=True),
    ],
    "einsum": [
        _make_einsum("cpi,cpj->cij", (5000, 8, 10), (5000, 8, 10)),
        _make_einsum("ikp,kjp->ijp", (3, 3, 50_000), (3, 3, 50_000)),
        _make_einsum("bshd,bthd->bhst", (3, 96, 8, 48), (3, 96, 8, 48), "float32"),
        _make_einsum("apbq,qcp->abc", (30, 20, 30, 20), (20, 40, 20)),
    ],
    "gram": [
        _make_gram((250, 40, 150)),
        _make_gram((640, 900)),
        _make_gram((500, 700), "float64"),
        _make_gram((48, 30_000), "float64", "transposed"),
    ],
}
PROGRAM_FAMILIES: dict[str, list[Workload]] = {
    "dynamic": [
        RandomShapes(5000, 30, dtype="float64"),
        RandomShapes(2500, 80),
        RandomShapes(800, 12, max_batch_size=150),
        GrowingCache(6, 600, 64),
    ],
    "chain": [
        Congruence(Operand((6, 6), "float64"), Operand((30_000, 6, 6), "float64")),
        Congruence(Operand((100_000, 3, 3)), Operand((100_000, 3, 3))),
        _make_contraction("cxyz,px,qy,rz->cpqr", (3000, 6, 6, 6), (8, 6), (8, 6), (8, 6)),
        _make_contraction("bi,bij,bj->b", (40_000, 5), (40_000, 5, 5), (40_000, 5)),
    ],
    "indexed": [
        GatherMatMul(Operand((80_000, 1, 4), "float64"), Operand((500, 4, 4), "float64")),
        GatherMatMul(Operand((64, 1, 384)), Operand((16, 384, 256))),
        GroupedMatMul(Operand((96, 512)), Operand((8, 512, 768))),
        GroupedMatMul(Operand((12_000, 32), "float64"), Operand((400, 32, 32), "float64")),
    ],
    "fused_attention": [
        Attention(Operand((2, 12, 192, 64)), Operand((2, 12, 192, 64))),
        Attention(Operand((4, 12, 24, 32)), Operand((4, 12, 24, 32))),
        Attention(Operand((1, 6, 1024, 64)), Operand((1, 6, 1024, 64)), is_causal=True),
        Attention(Operand((1, 16, 1, 128)), Operand((1, 4, 900, 128))),
    ],
    "weight_only": [
        WeightOnlyMatMul(1, 2048, 2048, bits=4),
        WeightOnlyMatMul(1, 1024, 3072, bits=8, block_size=128),
        WeightOnlyMatMul(8, 1536, 1536, bits=4, block_size=64),
        WeightOnlyMatMul(128, 1024, 1024, bits=4),
    ],
}
ITEM_FAMILIES: dict[str, list[Workload]] = {
    "vectorized": [
        Vectorized(KALMAN_STEP, 10_000, 4, 2),
        Vectorized(KALMAN_STEP, 4000, 6, 3, "float32"),
        Vectorized(ELEMENT_STIFFNESS, 15_000, 3, 4),
        Vectorized(ELEMENT_STIFFNESS, 30_000, 2, 3, "float32"),
    ],
    "linalg": [
        Linalg("inv", Operand((20_000, 3, 3), "float64")),
        Linalg("solve", Operand((8000, 6, 6), "float64")),
        Linalg("cholesky", Operand((15_000, 4, 4))),
        Linalg("eigvalsh", Operand((10_000, 3, 3), "float64")),
    ],
}
FAMILIES = PRODUCT_FAMILIES | PROGRAM_FAMILIES | ITEM_FAMILIES
