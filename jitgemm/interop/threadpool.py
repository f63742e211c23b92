"""Registers jitgemm with threadpoolctl, which then lists and limits it like a BLAS."""

from __future__ import annotations

import threadpoolctl

import jitgemm
from jitgemm.runtime import threads


class JitgemmController(threadpoolctl.LibController):
    user_api = "blas"
    internal_api = "jitgemm"
    # threadpoolctl identifies a pool by a shared library. jitgemm has none, so it names the one that loads its kernels.
    filename_prefixes = ("libllvmlite", "llvmlite")

    def get_num_threads(self) -> int:
        return threads.get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        threads.set_num_threads(max(1, num_threads))

    def get_version(self) -> str:

        return jitgemm.__version__


threadpoolctl.register(JitgemmController)
