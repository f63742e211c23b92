import json
import subprocess
import sys

import pytest

import jitgemm
from benchmarks import chart
from jitgemm.bench.libraries import with_jitgemm
from jitgemm.bench.runner import BenchmarkResult, Measurement
from jitgemm.bench.workloads import FAMILIES, PROGRAM_FAMILIES
from jitgemm.cli import bench
from jitgemm.cli.main import main
from jitgemm.targets import get_active_target

SHORT_RUN_OPTIONS = ["--peer", "numpy", "--seconds", "0.001"]


@pytest.fixture(autouse=True)
def _wide_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")


@pytest.fixture
def _stub_measurements(monkeypatch):
    """Replace the runner with a stub, because running every workload would compile every dtype."""
    measurements = [Measurement("jitgemm", "batch_matmul", 5e-4), Measurement("numpy", "matmul", 1.5e-3)]
    measurements.append(Measurement("reference", "reference_matmul", 1e-3))
    monkeypatch.setattr(bench, "run_benchmark", lambda workload, *_: BenchmarkResult(workload, measurements, []))


def test_module_runs_as_command():
    version = subprocess.check_output([sys.executable, "-m", "jitgemm", "--version"], text=True)
    assert version == f"jitgemm {jitgemm.__version__}\n"


def test_info_table_and_json_agree(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("JITGEMM_CACHE_DIR", str(tmp_path / "[bold]"))
    assert main(["info", "--json"]) == 0
    info = json.loads(capsys.readouterr().out)
    assert (info["kernels"], info["threads"]) == (get_active_target().name, jitgemm.get_num_threads())
    assert info["cache"] == str(tmp_path / "[bold]")
    assert main(["info"]) == 0
    table = capsys.readouterr().out
    assert all(x in table for x in (info["cpu"], info["threading_layer"], info["cache"], info["tiles"]["float32"]))


def test_bench_times_given_shapes_and_prints_progress_to_stderr(capsys):
    assert main(["bench", "6x3x4@4x5", "0x2@2", "--dtype", "float64", "--json", *SHORT_RUN_OPTIONS]) == 0
    out, err = capsys.readouterr()
    result, empty = json.loads(out)["results"]
    jitgemm_seconds, *baseline_seconds = (time["seconds"] for time in result["times"])
    assert (result["workload"], result["flops"], result["fastest_peer"]) == ("6x3x4 @ 4x5 float64", 720, "numpy")
    assert list(result["times"][0]) == ["library", "way", "seconds"]
    assert result["speedup"] == min(baseline_seconds) / jitgemm_seconds
    assert result["faults"] == empty["faults"] == []
    assert result["reference_seconds"] > 0
    assert {time["library"] for time in result["times"]} == {"jitgemm", "numpy"}
    assert "[2/2] 0x2 @ 2 float64" in err


@pytest.mark.usefixtures("_stub_measurements")
def test_bench_shows_one_workload_of_each_family_by_default(capsys):
    assert main(["bench"]) == 0
    lines = capsys.readouterr().out.splitlines()
    rows = [line.split() for line in lines if "3.00x" in line]
    assert "on the reference kernel 1 ms" in [" ".join(line.split()) for line in lines]
    assert [row[0] for row in rows] == [*FAMILIES, "products", "programs", "functions"]
    assert rows[0][-6:] == ["500", "µs", "1.5", "ms", "numpy", "3.00x"]


@pytest.mark.usefixtures("_stub_measurements")
@pytest.mark.parametrize(
    ("family_arguments", "families"), [(["half", "tiny"], ["half", "tiny"]), (["all"], list(FAMILIES))]
)
def test_bench_runs_families_and_chart_plots_them(capsys, family_arguments, families):
    assert main(["bench", *family_arguments, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [x["workload"] for x in report["results"]] == [str(x) for name in families for x in FAMILIES[name]]
    categories = ["products", "programs", "functions"] if set(families) & set(PROGRAM_FAMILIES) else ["products"]
    assert report["speedups"] == pytest.approx(dict.fromkeys(categories, 3))
    figure = chart.draw_chart(report)
    assert [axes.get_title("left") for axes in figure.axes] == [f"{x}: 3.00×" for x in categories]
    assert [label.get_text() for axes in figure.axes for label in axes.get_yticklabels()] == families
    assert {text.get_text() for axes in figure.axes for text in axes.texts} == {"3.00×"}
    assert report["machine"]["cpu"] in figure.get_suptitle()


def test_bench_fails_on_incorrect_result(capsys, monkeypatch):
    monkeypatch.setattr(with_jitgemm, "get_matmul_variants", lambda a, b: [("batch_matmul", lambda: a)])
    assert main(["bench", "4x4@4x4", *SHORT_RUN_OPTIONS]) == 1
    out, err = capsys.readouterr()
    assert "incorrect" in out
    assert "jitgemm returned an incorrect result for 4x4 @ 4x4 float32" in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["tiny", "2x3@4x5"], "(2, 3)"),
        (["2x3"], "'2x3' is neither two shapes"),
        (["2x@x3"], "'2x@x3' is neither two shapes"),
        (["tinny"], "tiny, small"),
        (["2@2", "--dtype", "float33"], "float33"),
        (["2@2", "--dtype", "object"], "no kernel for --dtype object"),
        (["tiny", "--dtype", "int8"], "--dtype applies to given shapes"),
        (["--seconds", "nan"], "--seconds must be a positive number"),
        (["--peer", "jax"], "not installed: jax"),
    ],
)
def test_invalid_arguments_print_one_line_before_benchmarking(capsys, monkeypatch, arguments, cause):
    monkeypatch.setattr(bench, "get_installed_baselines", lambda: ["numpy"])
    assert main(["bench", *arguments]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert err.startswith("jitgemm bench: error: ")
    assert cause in err


def test_oversized_shapes_report_allocation_error(capsys):
    assert main(["bench", "100000000x100000000@100000000", *SHORT_RUN_OPTIONS]) == 1
    assert "error: Unable to allocate" in capsys.readouterr().err


def test_subcommand_is_required(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "usage: jitgemm" in capsys.readouterr().err
