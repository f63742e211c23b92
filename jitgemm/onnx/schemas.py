"""The schemas of the supported ops: ONNX's own, and those of the `com.microsoft` domain, which onnx does not have."""

from __future__ import annotations

import operator
from collections.abc import Mapping

import onnx
from onnx import AttributeProto, NodeProto, defs, helper
from onnx.defs import OpSchema

from jitgemm.onnx.errors import UnsupportedError

MICROSOFT_DOMAIN = "com.microsoft"

# The implemented versions. A later one is rejected, because its semantics may differ.
VERSIONS = {
    "MatMul": (1, 9, 13),
    "Gemm": (1, 6, 7, 9, 11, 13, 29),
    "MatMulInteger": (10,),
    "QLinearMatMul": (10, 21),
    "Einsum": (12, 28),
    "GroupedMatMul": (29,),
    "Attention": (23, 24, 25),
    "Conv": (1, 11, 22),
    "ConvTranspose": (1, 11, 22),
}

_AttrType = OpSchema.AttrType
_Option = OpSchema.FormalParameterOption
_FLOATS = "float float16 bfloat16"
_BYTES = "int8 uint8"


def _define_schema(
    name: str,
    inputs: str,
    outputs: str,
    types: Mapping[str, str],
    required: tuple[str, ...] = (),
    **optional: int | float | str | OpSchema.AttrType,
) -> OpSchema:
    """Build a `com.microsoft` schema.

    A parameter is written `name:type_variable`, with a trailing `?` if it is optional. The `required` attributes are
    integers. An `optional` attribute is given by its default value, or by its type if it has no default.
    """

    def parse_parameters(declarations: str) -> list[OpSchema.FormalParameter]:
        return [
            OpSchema.FormalParameter(
                *item.removesuffix("?").split(":"),
                param_option=_Option.Optional if item.endswith("?") else _Option.Single,
            )
            for item in declarations.split()
        ]

    attributes = [OpSchema.Attribute(key, _AttrType.INT, required=True) for key in required]
    for key, value in optional.items():
        if isinstance(value, _AttrType):
            attributes.append(OpSchema.Attribute(key, value, required=False))
        else:
            attributes.append(OpSchema.Attribute(key, helper.make_attribute(key, value)))
    return OpSchema(
        name,
        MICROSOFT_DOMAIN,
        1,
        inputs=parse_parameters(inputs),
        outputs=parse_parameters(outputs),
        type_constraints=[(key, [f"tensor({x})" for x in names.split()], "") for key, names in types.items()],
        attributes=attributes,
    )


MICROSOFT_SCHEMAS = {
    schema.name: schema
    for schema in (
        _define_schema(
            "FusedMatMul",
            "A:T B:T",
            "Y:T",
            {"T": f"{_FLOATS} double"},
            alpha=1.0,
            transA=0,
            transB=0,
            transBatchA=0,
            transBatchB=0,
        ),
        _define_schema(
            "FusedGemm",
            "A:T B:T C:T?",
            "Y:T",
            {"T": "float float16 double int32 int64 uint32 uint64"},
            alpha=1.0,
            beta=1.0,
            transA=0,
            transB=0,
            activation=_AttrType.STRING,
            activation_alpha=_AttrType.FLOAT,
            activation_beta=_AttrType.FLOAT,
            activation_gamma=_AttrType.FLOAT,
        ),
        _define_schema(
            "DynamicQuantizeMatMul",
            "A:T1 B:T2 b_scale:T1 b_zero_point:T2? bias:T1?",
            "Y:T1",
            {"T1": "float", "T2": _BYTES},
        ),
        _define_schema(
            "MatMulIntegerToFloat",
            "A:T1 B:T2 a_scale:T3 b_scale:T3 a_zero_point:T1? b_zero_point:T2? bias:T3?",
            "Y:T3",
            {"T1": _BYTES, "T2": _BYTES, "T3": "float float16"},
        ),
        _define_schema(
            "QGemm",
            "A:TA a_scale:T a_zero_point:TA B:TB b_scale:T b_zero_point:TB C:TC? y_scale:T? y_zero_point:TYZ?",
            "Y:TY",
            {"T": "float", "TA": _BYTES, "TB": _BYTES, "TC": "int32", "TYZ": _BYTES, "TY": f"float {_BYTES}"},
            alpha=1.0,
            transA=0,
            transB=0,
        ),
        _define_schema(
            "MatMulBnb4",
            "A:T1 B:T2 absmax:T1",
            "Y:T1",
            {"T1": _FLOATS, "T2": "uint8"},
            ("K", "N", "block_size", "quant_type"),
            training_mode=0,
            transB=1,
        ),
        _define_schema(
            "MatMulNBits",
            "A:T1 B:T2 scales:T1 zero_points:T3? g_idx:T4? bias:T1?",
            "Y:T1",
            {"T1": _FLOATS, "T2": "uint8", "T3": f"uint8 {_FLOATS}", "T4": "int32"},
            ("K", "N", "block_size"),
            bits=4,
            accuracy_level=0,
            weight_prepacked=0,
        ),
        _define_schema(
            "Attention",
            "input:T weights:T bias:T? mask_index:M? past:T? attention_bias:T? past_sequence_length:M?",
            "output:T present:T?",
            {"T": _FLOATS, "M": "int32"},
            ("num_heads",),
            unidirectional=0,
            scale=_AttrType.FLOAT,
            mask_filter_value=_AttrType.FLOAT,
            qkv_hidden_sizes=_AttrType.INTS,
            do_rotary=_AttrType.INT,
            rotary_embedding_dim=_AttrType.INT,
            past_present_share_buffer=_AttrType.INT,
        ),
        _define_schema(
            "GroupQueryAttention",
            "query:T key:T? value:T? past_key:T_CACHE? past_value:T_CACHE? seqlens_k:M total_sequence_length:M "
            "cos_cache:T? sin_cache:T? position_ids:tensor(int64)? attention_bias:T? head_sink:T? "
            "k_scale:T_KV_SCALE? v_scale:T_KV_SCALE? q_norm_weight:T? k_norm_weight:T? query_seqlens:M?",
            "output:T present_key:T_CACHE? present_value:T_CACHE? output_qk:T?",
            {"T": _FLOATS, "T_CACHE": f"{_FLOATS} {_BYTES} float8e4m3fn", "T_KV_SCALE": "float", "M": "int32"},
            ("num_heads", "kv_num_heads"),
            scale=_AttrType.FLOAT,
            softcap=_AttrType.FLOAT,
            causal=1,
            local_window_size=-1,
            sliding_window_cache=0,
            do_rotary=_AttrType.INT,
            rotary_interleaved=_AttrType.INT,
            smooth_softmax=-1,
            qk_output=0,
            kv_cache_bit_width=_AttrType.INT,
            k_quant_type="NONE",
            v_quant_type="NONE",
            qk_norm_epsilon=1e-6,
            q_norm_epsilon=_AttrType.FLOAT,
            k_norm_epsilon=_AttrType.FLOAT,
        ),
    )
}


def normalize_domain(domain: str) -> str:
    """Return "" for both spellings of ONNX's default domain."""
    return "" if domain == "ai.onnx" else domain


def normalize_node(node: NodeProto) -> NodeProto:
    """Return `node`, or a copy whose domain is "" instead of "ai.onnx", which parts of onnx do not accept."""
    if node.domain == "ai.onnx":
        node = NodeProto.FromString(node.SerializeToString())
        node.domain = ""
    return node


def get_op_key(node: NodeProto) -> tuple[str, str]:
    return normalize_domain(node.domain), node.op_type


def get_op_name(node: NodeProto) -> str:
    """Return the op_type, qualified by its domain unless that is the default domain."""
    return ".".join(filter(None, get_op_key(node)))


def is_product(node: NodeProto) -> bool:
    domain, op_type = get_op_key(node)
    return op_type in MICROSOFT_SCHEMAS if domain == MICROSOFT_DOMAIN else not domain and op_type in VERSIONS


def get_schema(node: NodeProto, opset: int) -> OpSchema:
    """`opset` is the version of the default domain. The `com.microsoft` ops have only one version."""
    if not is_product(node):
        raise UnsupportedError(
            f"the supported ops are {', '.join(VERSIONS)} in ONNX's default domain, "
            f"and {', '.join(MICROSOFT_SCHEMAS)} in {MICROSOFT_DOMAIN}"
        )
    if node.domain == MICROSOFT_DOMAIN:
        return MICROSOFT_SCHEMAS[node.op_type]
    versions = VERSIONS[node.op_type]
    latest = defs.onnx_opset_version()
    if not versions[0] <= operator.index(opset) <= latest:
        raise UnsupportedError(f"opset {opset} is outside {versions[0]} to {latest}, which onnx {onnx.__version__} has")
    schema = defs.get_schema(node.op_type, opset)
    if schema.since_version not in versions:
        raise UnsupportedError(f"opset {opset} has version {schema.since_version}, but jitgemm implements {versions}")
    return schema


def validate_node(node: NodeProto, schema: OpSchema) -> None:
    """Check the inputs, outputs and attributes. `onnx.checker` can check only globally registered schemas."""
    for kind, names, parameters, min_count, max_count in (
        ("input", node.input, schema.inputs, schema.min_input, schema.max_input),
        ("output", node.output, schema.outputs, schema.min_output, schema.max_output),
    ):
        if not min_count <= len(names) <= max_count:
            raise ValueError(f"{kind} size {len(names)} is outside the range {min_count} to {max_count}")
        for index, name in enumerate(names):
            parameter = parameters[min(index, len(parameters) - 1)]
            if not name and parameter.option != _Option.Optional:
                raise ValueError(f"{kind} {index} ({parameter.name}) is required, but its name is an empty string")
    declared = schema.attributes
    names_seen = set()
    for attribute in node.attribute:
        name = attribute.name
        if attribute.ref_attr_name:
            raise ValueError(f"{name} has no value, but refers to a function's {attribute.ref_attr_name!r}")
        if name not in declared:
            raise ValueError(f"attribute {name!r} is not in the schema of {schema.name}-{schema.since_version}")
        expected_type = int(declared[name].type)  # type: ignore[call-overload]
        if attribute.type != expected_type:
            raise ValueError(f"attribute {name!r} must have type {AttributeProto.AttributeType.Name(expected_type)}")
        if name in names_seen:
            raise ValueError(f"attribute {name!r} occurs twice")
        names_seen.add(name)
    for name, declaration in declared.items():
        if declaration.required and name not in names_seen:
            raise ValueError(f"the required attribute {name!r} is missing")
