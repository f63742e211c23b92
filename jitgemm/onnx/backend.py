"""ONNX's backend interface, through which its conformance tests drive jitgemm."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, defs, helper
from onnx.backend import base

from jitgemm.onnx.evaluator import Evaluator
from jitgemm.onnx.models import Path
from jitgemm.onnx.node import Value
from jitgemm.onnx.schemas import normalize_domain

Inputs = np.ndarray | Sequence[Value] | Mapping[str, Value]


class PreparedModel(base.BackendRep):
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._required_names = [name for name in evaluator.input_names if name not in evaluator.rt_inits_]
        self._outputs_type = base.namedtupledict("Outputs", evaluator.output_names)

    def run(self, inputs: Inputs, **kwargs: object) -> tuple[Value, ...]:
        """`inputs` has a value for each graph input without an initializer, in order, or maps names to values."""
        return self._outputs_type(*self._evaluator.run(None, _make_feeds(self._required_names, inputs)))


class Backend(base.Backend):
    """Runs whole models, on the CPU, with `Evaluator`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelProto | Path, device: str = "CPU", **kwargs: object) -> bool:
        """Return whether `prepare` succeeds: the device, every op and every node's attributes are supported."""
        try:
            cls.prepare(model, device)
        except ValueError:
            return False
        return True

    @classmethod
    def prepare(cls, model: ModelProto | Path, device: str = "CPU", **kwargs: object) -> PreparedModel:
        if not cls.supports_device(device):
            raise ValueError(f"jitgemm runs on the CPU, not on {device!r}")
        return PreparedModel(Evaluator(model))

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Inputs, device: str = "CPU", outputs_info: object = None, **kwargs: Any
    ) -> tuple[Value, ...]:
        """`inputs` has a value for each input that the node names. `opset_version` defaults to the latest."""
        feeds = _make_feeds([name for name in node.input if name], inputs)
        graph_inputs, graph_outputs = (
            [helper.make_empty_tensor_value_info(x) for x in names if x] for names in (feeds, node.output)
        )
        latest_version = 1 if normalize_domain(node.domain) else defs.onnx_opset_version()
        opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", latest_version))
        model = helper.make_model(
            helper.make_graph([node], node.op_type, graph_inputs, graph_outputs), opset_imports=[opset]
        )
        return cls.prepare(model, device).run(feeds)


def _make_feeds(names: list[str], inputs: Inputs) -> dict[str, Value]:
    if isinstance(inputs, Mapping):
        return dict(inputs)
    values = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
    if len(values) != len(names):
        raise ValueError(f"{len(names)} inputs are needed, {names}, but {len(values)} were given")
    return dict(zip(names, values, strict=True))
