import json

import numpy as np
import pytest

from jitgemm.cli import info, precompile
from jitgemm.cli.main import main
from jitgemm.jit.cache import get_cache_directory


@pytest.mark.parametrize("names", [[], ["bfloat16", "int8"]])
def test_dtypes_reach_precompile(capsys, monkeypatch, names):
    calls = []
    monkeypatch.setattr(precompile, "precompile", lambda *dtypes: calls.append(dtypes))
    assert main(["precompile", *names]) == 0
    assert calls == [tuple(map(np.dtype, names))]
    assert str(get_cache_directory()) in capsys.readouterr().out


@pytest.mark.parametrize(("name", "cause"), [("float33", "float33"), ("object", "no kernel for dtype object")])
def test_invalid_dtype_prints_one_line(capsys, name, cause):
    assert main(["precompile", "float32", name]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("jitgemm precompile: error: ")
    assert cause in line


def test_unusable_cache_directory_is_an_error(capsys, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JITGEMM_CACHE_DIR", str(tmp_path / "file"))
    assert main(["precompile"]) == 1
    assert str(tmp_path / "file") in capsys.readouterr().err


def test_commands_report_an_absent_cache_directory(capsys, monkeypatch):
    for module in (info, precompile):
        monkeypatch.setattr(module, "get_cache_directory", lambda: None)
    assert main(["precompile"]) == 1
    assert "set JITGEMM_CACHE_DIR" in capsys.readouterr().err
    assert main(["info", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["cache"] is None
    assert main(["info"]) == 0
    assert capsys.readouterr().out.split()[-2:] == ["cache", "none"]
