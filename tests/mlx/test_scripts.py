"""The MLX example and benchmark."""

import re
import runpy
import sys
from pathlib import Path

import mlx.core as mx

from benchmarks import mlx_speed
from tests.mlx import tiny
from tests.mlx.helpers import close


def test_the_example(uncompiled, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--model", tiny.make(tmp_path), "--steps", "2"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/mlx_tokens.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "Changed by training: model.embed_tokens.weight:new\n" in printed
    gaps = re.findall(r"logits differ by (\S+)", printed)
    assert [float(gap) < 1e-4 for gap in gaps] == [True, True]
    texts = re.findall(r"Review: .*", printed)
    assert len(texts) == 6
    assert texts[:2] == texts[4:]


def test_the_benchmarks_methods_follow_the_same_losses():
    for builds in mlx_speed.workloads(quick=True).values():
        steps = [build() for name, build in builds.items() if name != "floor"]
        curves = mx.array([[step().item() for _ in range(3)] for step in steps])
        assert (curves[:, 0] - curves[:, 2] > 1e-5).all()
        alike = 1 if "LoRA" in builds else 3  # LoRA starts as the same function, and goes its way
        close(curves[:, :alike], mx.stack([curves[0, :alike]] * len(steps)), 1e-6)


def test_the_benchmark_prints_its_table(quick_collections, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--quick"])
    mlx_speed.main()
    lines = [line.split("|") for line in capsys.readouterr().out.splitlines() if "|" in line][2:]
    methods = ["floor", "slicenn", "concatenate", "masked gradient"]
    assert [line[2].strip() for line in lines] == ["floor", "slicenn", "LoRA"] * 3 + methods * 3
    assert all(float(line[4]) > 0 for line in lines)
