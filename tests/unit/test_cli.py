import json
import os
import re
import subprocess
import sys
import time
from contextlib import closing, suppress
from http.client import HTTPConnection

import pytest

import forklab as fl
from forklab import lab
from forklab.cli import COMMANDS, main

LINEAR = ["gemm.f16.512x512x512", "--target", "sm_89"]


@pytest.fixture
def forklab(capsys, tmp_path, monkeypatch):
    """Runs a command that must succeed, in an empty folder, and gives its stdout."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return printed.out

    return run


def test_help_imports_nothing_slow():
    script = """
import contextlib, sys
from forklab.cli import COMMANDS, main
for words in [[], *([name] for name in COMMANDS)]:
    with contextlib.suppress(SystemExit):
        main([*words, "--help"])
print(sorted({"cuda", "jupyterlab", "matplotlib", "numba", "pandas", "torch"} & sys.modules.keys()))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert all(f"usage: forklab {name}" in output for name in COMMANDS)
    assert output.endswith("\n[]\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compile", "gemm.8x8"], "its form is"),
        (["compile", "gemm.8x8x8", "--target", "sm_1"], "unknown target"),
        (["compile", *LINEAR, "--pins", "STAGE=d4/smem-tma"], "Nearest legal values"),
        (["compile", *LINEAR, "--pins", "STAG=d2/smem"], "did you mean STAGE"),
        (["compile", "absent.json"], "absent.json"),
        (["compile", "Qwen/Qwen3-0.6B"], "--layer N"),
        (["compile", "gemm.8x8x8", "--tokens", "3"], "--layer N"),
        (["run", "gemm.8x8x8", "--target", "cpu", "--device", "7"], "no device '7'"),
        (["report", "absent.toml"], "absent.toml"),
        (["report", "suite", "--only", "nothing*"], "no row matches"),
        (["report", "suite", "--part", "3/2"], "no part 3 of 2"),
        (["compare", "a.json"], "two reports"),
        (["lab", "--copy-only", "--folder", f"{__file__}/below"], "below"),
    ],
)
def test_a_mistake_is_one_message_and_a_failing_status(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 1
    printed = capsys.readouterr()
    assert printed.err.startswith(f"forklab {arguments[0]}: error: ") and message in printed.err
    assert not printed.out and not list(tmp_path.iterdir())


def test_devices_marks_the_best_and_lists_features(forklab):
    assert forklab("devices").count("(best)") == 1
    lines = {line.split()[0]: line for line in forklab("devices", "--targets").splitlines()}
    assert "wgmma" in lines["sm_90"] and "wgmma" not in lines["sm_89"] and "64 lanes" in lines["gfx942"]


def test_knobs_prints_the_schema_or_a_graphs_offers(forklab):
    assert "TF32 (str, default '', precision gate)" in forklab("knobs")
    offers = forklab("knobs", *LINEAR, "--pins", "WORK=w2x2")
    assert "WORK: w2x2*\n" in offers and "d2/smem-async" in offers and "attention declines" in offers


def test_compile_realises_pins_as_written(forklab, monkeypatch):
    pins = "WORK=w2x2,TILE=f2x8,STAGE=d2/smem-async"
    assert all(pin in forklab("compile", *LINEAR, "--pins", pins) for pin in pins.split(","))
    assert "cp.async" in forklab("compile", *LINEAR, "--pins", pins, "--ir", "source")
    monkeypatch.setenv("FORKLAB_REDUCE", "g2k")
    tile = forklab("compile", *LINEAR, "--pins", "WORK=w2x2", "--pins", "TILE=f2x8", "--ir", "tile")
    assert "=== 1: " in tile and "=== 2: " not in tile


def test_a_graph_comes_from_a_file_code_or_a_model(forklab, tmp_path):
    code = "F.linear(torch.randn(8, 24), torch.randn(16, 24))"
    graph = forklab("compile", "--code", code, "--target", "cpu", "--ir", "graph", "--save-graph", "g.json")
    assert "linear" in graph and forklab("compile", "g.json", "--target", "cpu", "--ir", "graph") == graph
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    assert "k_attention" in forklab("compile", "config.json", "--layer", 1, "--tokens", 4, "--target", "cpu")


def test_run_verifies_and_times(forklab):
    output = forklab(
        "run", "softmax.f32.4x64", "--target", "cpu", "--bench", "--peers", "numpy", "--in-process"
    )
    assert "verified on cpu:0" in output
    times = {line.split()[0]: float(line.split()[1]) for line in output.splitlines()[-2:]}
    assert times["forklab"] > 0 and times["numpy"] > 0


def test_a_tuned_winner_travels_as_a_golden(forklab, fresh_home, tmp_path):
    pins = "WORK=t1,TILE=f1x64"
    tuning = ["tune", "softmax.f32.4x64", "--target", "cpu", "--pins", pins, "--seconds", 1]
    assert "Best: " in forklab(*tuning, "--golden", "g.json", "--csv", "all.csv", "--rules", "rules.json")
    assert "final,forklab" in (tmp_path / "all.csv").read_text()
    assert json.loads((tmp_path / "rules.json").read_text())["engine_overrides"]
    assert "softmax.f32.4x64" in forklab("goldens", "import", "g.json")
    assert "TILE=f1x64" in forklab("compile", "softmax.f32.4x64", "--target", "cpu")
    golden = tmp_path / "g.json"
    golden.write_text(golden.read_text().replace('"STAGE": ""', '"STAGE": "d4/smem-tma"'))
    assert main(["goldens", "replay", "g.json"]) == 1


def test_lab_serves_the_first_lesson_only_to_the_tokens_holder(tmp_path):
    folders = {f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "DATA", "RUNTIME")}
    command = [sys.executable, "-m", "forklab", "lab", "--no-browser", "--port=0"]
    server = subprocess.Popen(
        command, cwd=tmp_path, env=os.environ | folders, stderr=subprocess.PIPE, text=True
    )
    with server:
        try:
            found = (
                re.search(r"http://(?:localhost|127.0.0.1):(\d+)(\S+)\?token=(\w+)", line)
                for line in server.stderr
            )
            port, page, token = next(filter(None, found)).groups()

            def status_of(path):
                for _ in range(600):  # Jupyter prints its address before it listens
                    connection = HTTPConnection("localhost", int(port), timeout=60)
                    with closing(connection), suppress(ConnectionRefusedError):
                        connection.request("GET", path)
                        return connection.getresponse().status
                    time.sleep(0.1)
                return None

            first = min(lab.shipped_folder().glob("*.ipynb")).name
            assert page == f"/lab/tree/{first}"
            assert status_of(f"/api/contents/{first}") == 403
            assert status_of(f"/api/contents/{first}?token={token}") == 200
        finally:
            server.kill()


def test_lab_never_replaces_a_users_copy(forklab, tmp_path):
    forklab("lab", "--copy-only")
    edited, deleted = sorted((tmp_path / "forklab-notebooks").glob("*.ipynb"))[:2]
    edited.write_text("my work")
    deleted.unlink()
    assert lab.copy_course(edited.parent) == [edited]
    assert edited.read_text() == "my work"
    assert deleted.read_bytes() == (lab.shipped_folder() / deleted.name).read_bytes()


def test_a_name_that_the_terminal_cannot_spell_is_escaped(tmp_path):
    path = tmp_path / "graph.json"
    fl.save_graph(fl.Graph(fl.relu(fl.tensor("Größe", (4,), "f32"))), path)
    command = [sys.executable, "-m", "forklab", "compile", str(path), "--ir", "graph"]
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert rb"Gr\xf6\xdfe" in subprocess.run(command, env=ascii_only, capture_output=True, check=True).stdout
