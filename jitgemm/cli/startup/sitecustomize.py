"""What `python` imports first under `jitgemm run`. It schedules the patch, and then removes every trace of itself."""

import os
import sys

_directory, _, _original_search_path = os.environ.pop("PYTHONPATH").partition(os.pathsep)
if _original_search_path:
    os.environ["PYTHONPATH"] = _original_search_path

# The package is imported from where the command came from, even if the program cannot find it there.
_path_index = sys.path.index(_directory)
sys.path[_path_index] = os.path.normpath(os.path.join(_directory, *[os.pardir] * 3))
try:
    from jitgemm.cli.compile_notice import enable_compile_notice
    from jitgemm.cli.deferred_patch import patch_numpy_on_import
finally:
    del sys.path[_path_index]
enable_compile_notice()
patch_numpy_on_import()

del sys.modules[__name__]
import sitecustomize  # noqa: E402, F401  the one that this file hides; `site` ignores the error if there is none
