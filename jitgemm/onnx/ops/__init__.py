"""Each op as calls of jitgemm's functions, after the checks that only ONNX makes."""

from jitgemm.onnx.node import Node
from jitgemm.onnx.ops import attention, block_quantized, convolution, dense, grouped, quantized
from jitgemm.onnx.ops.base import Epilogue, Translation
from jitgemm.onnx.schemas import MICROSOFT_DOMAIN

NO_EPILOGUE = Epilogue()
_TRANSLATIONS: dict[tuple[str, str], type[Translation]] = {
    ("", "MatMul"): dense.MatMul,
    ("", "Gemm"): dense.Gemm,
    ("", "Einsum"): dense.Einsum,
    ("", "Conv"): convolution.Conv,
    ("", "ConvTranspose"): convolution.ConvTranspose,
    ("", "MatMulInteger"): quantized.MatMulInteger,
    ("", "QLinearMatMul"): quantized.QLinearMatMul,
    ("", "GroupedMatMul"): grouped.GroupedMatMul,
    ("", "Attention"): attention.Attention,
    (MICROSOFT_DOMAIN, "Attention"): attention.MicrosoftAttention,
    (MICROSOFT_DOMAIN, "GroupQueryAttention"): attention.GroupQueryAttention,
    (MICROSOFT_DOMAIN, "MatMulNBits"): block_quantized.MatMulNBits,
    (MICROSOFT_DOMAIN, "FusedMatMul"): dense.FusedMatMul,
    (MICROSOFT_DOMAIN, "FusedGemm"): dense.FusedGemm,
    (MICROSOFT_DOMAIN, "DynamicQuantizeMatMul"): quantized.DynamicQuantizeMatMul,
    (MICROSOFT_DOMAIN, "MatMulIntegerToFloat"): quantized.MatMulIntegerToFloat,
    (MICROSOFT_DOMAIN, "QGemm"): quantized.QGemm,
    (MICROSOFT_DOMAIN, "MatMulBnb4"): block_quantized.MatMulBnb4,
}


def translate_node(node: Node, epilogue: Epilogue = NO_EPILOGUE) -> Translation:
    return _TRANSLATIONS[node.schema.domain, node.op_type](node, epilogue)
