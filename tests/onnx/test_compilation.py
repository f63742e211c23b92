import sys
from importlib import util

from jitgemm.jit.compiler import KernelSpec
from jitgemm.onnx.compilation import add_source_to_cache_key


def test_the_cache_key_follows_the_source_of_the_module(tmp_path, monkeypatch):
    def get_cache_key(result):
        path = tmp_path / "kernels.py"
        path.write_text(f"def run_kernel(): return {result}")
        spec = util.spec_from_file_location("kernels", path)
        monkeypatch.setitem(sys.modules, "kernels", module := util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return KernelSpec(add_source_to_cache_key(module.run_kernel)).cache_key

    assert get_cache_key(1) == get_cache_key(1) != get_cache_key(2)
