"""Two processes on MLX's ring back end, over loopback, match one."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import mlx.core as mx

from tests.mlx import ring_worker
from tests.mlx.helpers import close, same


def loopback_addresses(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    addresses = [[f"127.0.0.1:{each.getsockname()[1]}"] for each in sockets]
    for each in sockets:
        each.close()
    return addresses


def test_two_ranks_match_one_process(tmp_path):
    hosts = tmp_path / "hosts.json"
    hosts.write_text(json.dumps(loopback_addresses(2)))
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", ring_worker.__name__, tmp_path / f"{rank}.safetensors"],
            cwd=Path(__file__).parents[3],
            env=os.environ | {"MLX_HOSTFILE": str(hosts), "MLX_RANK": str(rank)},
        )
        for rank in range(2)
    ]
    try:
        assert [process.wait(timeout=120) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
            process.wait()
    expected = ring_worker.train(ring_worker.IDS, lambda grads: grads)
    first, second = (mx.load(str(tmp_path / f"{rank}.safetensors")) for rank in range(2))
    assert set(first) == set(expected)
    for address, leaf in expected.items():
        same(first[address], second[address])
        close(first[address], leaf)
    alone = ring_worker.train(ring_worker.IDS[:1], lambda grads: grads)
    assert not mx.allclose(alone["table.weight:new"], first["table.weight:new"], atol=1e-3)
