"""Keeps `torch.compile` from tracing jitgemm, without importing PyTorch and at no cost per call.

Its tracer, Dynamo, would run jitgemm's NumPy code on tensors. `torch.compiler.disable` prevents that with a wrapper;
here the functions and their code objects are marked instead, so a call is a graph break that runs as ordinary Python.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from types import CodeType, FunctionType

from jitgemm.import_hooks import call_after_import

_code_objects: list[CodeType] = []


def exclude_from_tracing(*definitions: object) -> None:
    """Exclude these functions, the methods and properties of these classes, and everything that they call."""
    for definition in definitions:
        for member in vars(definition).values() if isinstance(definition, type) else [definition]:
            function = member.fget if isinstance(member, property) else member
            # Generated methods, such as a named tuple's, share their code objects with other classes.
            if isinstance(function, FunctionType) and function.__globals__.get("__name__", "").startswith("jitgemm."):
                function._torchdynamo_disable = True  # type: ignore[attr-defined]  # a traced caller does not inline it
                _code_objects.append(function.__code__)
    call_after_import("torch._dynamo", _skip_code_objects)


def _skip_code_objects() -> None:
    """Tell Dynamo's frame evaluation hook to skip these frames and their callees."""
    with suppress(AttributeError):  # the API is private, and its absence must not break an import of PyTorch
        hook = sys.modules["torch"]._C._dynamo.eval_frame
        strategy = hook._FrameExecStrategy(hook._FrameAction.SKIP, hook._FrameAction.SKIP)
        for code in _code_objects:
            hook.set_code_exec_strategy(code, strategy)
