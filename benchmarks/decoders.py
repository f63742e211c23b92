"""Compares `Evaluator` with ONNX Runtime on decoder models: the time per token, and the resident memory.

python -m benchmarks.decoders int4/model.onnx torch/model.onnx --past 128 1024
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import time

import numpy as np
import psutil

WARM_UP_COUNT = 5
TOKEN_COUNT = 20


def make_feeds(path: str, past_length: int) -> dict[str, np.ndarray]:
    """Return the inputs for one token. The caches have 3 heads of size 64 where the model leaves that open."""
    import onnx  # not at the top, where it would add to the memory of ONNX Runtime's process

    rng = np.random.default_rng(0)
    feeds = {
        "input_ids": np.array([[1000]]),
        "attention_mask": np.ones((1, past_length + 1), np.int64),
        "position_ids": np.array([[past_length]]),
    }
    for value in onnx.load(path, load_external_data=False).graph.input:
        if value.name not in feeds:
            dims = value.type.tensor_type.shape.dim
            shape = 1, dims[1].dim_value or 3, past_length, dims[3].dim_value or 64
            feeds[value.name] = rng.standard_normal(shape, np.float32) / 16
    return feeds


def measure_decoder(
    library: str, path: str, all_feeds: list[dict[str, np.ndarray]]
) -> list[tuple[float, int, np.ndarray]]:
    """Return the median seconds per token, the resident bytes and the logits, for each element of `all_feeds`."""
    if library == "jitgemm":
        from jitgemm.onnx import Evaluator

        session = Evaluator(path)
        input_names = session.input_names
    else:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = len(os.sched_getaffinity(0))
        session = onnxruntime.InferenceSession(path, options)
        input_names = [x.name for x in session.get_inputs()]
    results = []
    for feeds in all_feeds:
        feeds = {name: feeds[name] for name in input_names}
        cache_names = [name for name in input_names if name.startswith("past")]
        durations = []
        for index in range(WARM_UP_COUNT + TOKEN_COUNT):
            start = time.perf_counter()
            outputs = session.run(None, feeds)
            durations.append(time.perf_counter() - start)
            if not index:
                first_logits = outputs[0].copy()
            feeds.update(zip(cache_names, outputs[1:], strict=True))
            feeds["attention_mask"] = np.ones((1, outputs[1].shape[2] + 1), np.int64)
        results.append((float(np.median(durations[WARM_UP_COUNT:])), psutil.Process().memory_info().rss, first_logits))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--past", type=int, nargs="+", default=[128, 1024], help="lengths of the cache")
    args = parser.parse_args()
    for path in args.paths:
        all_feeds = [make_feeds(path, length) for length in args.past]
        results = []
        for library in ("jitgemm", "onnxruntime"):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                results.append(pool.apply(measure_decoder, (library, path, all_feeds)))
        for length, (seconds, size, logits), (peer_seconds, peer_size, expected) in zip(
            args.past, *results, strict=True
        ):
            print(
                f"{path}, past {length}: speed {peer_seconds / seconds:.2f}x "
                f"({seconds * 1e3:.1f} ms, ONNX Runtime {peer_seconds * 1e3:.1f}), "
                f"memory {size / peer_size:.2f}x ({size >> 20} MiB, ONNX Runtime {peer_size >> 20}), "
                f"largest logit difference {np.abs(logits - expected).max():.2g}",
                flush=True,
            )


if __name__ == "__main__":
    main()
