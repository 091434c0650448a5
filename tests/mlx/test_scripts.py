"""The MLX benchmark."""

import sys

import mlx.core as mx

from benchmarks import mlx_speed
from tests.mlx.helpers import close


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
