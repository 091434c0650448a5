"""Two real processes on loopback, started once, that run each test's function together."""

import datetime
import faulthandler
import gc
import multiprocessing
import os
import sys
import traceback

import pytest
import torch
import torch.distributed as dist

RANKS = 2
PATIENCE = 120  # seconds, after which a rank counts as hung
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def serve(rank, rendezvous, pipe):
    os.environ.update(LOOPBACK)
    faulthandler.enable()
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", f"file://{rendezvous}", timeout, RANKS, rank)
    while True:
        function, args = pipe.recv()
        try:
            torch.manual_seed(0)
            function(*args)
        except BaseException:
            pipe.send(f"rank {rank}: {traceback.format_exc()}")
            return  # which fails the other rank's collectives, so that it does not wait
        gc.collect()
        gc.freeze()  # so that the next collection skips what has been imported
        pipe.send(None)


def answer(pipe):
    try:
        return pipe.recv() if pipe.poll(PATIENCE) else "a rank hung"
    except EOFError:
        return "a rank died"


class Ranks:
    def __init__(self, folders):
        self.folders, self.workers = folders, []

    def start(self):
        context, rendezvous = (
            multiprocessing.get_context("spawn"),
            self.folders.mktemp("gloo") / "meet",
        )
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(rank, rendezvous, theirs), daemon=True)
            process.start()
            self.workers.append((process, ours))

    def stop(self):
        for process, pipe in self.workers:
            process.kill()
            process.join()
            pipe.close()
        self.workers = []

    def __call__(self, function, *args):
        if not self.workers:
            self.start()
        for _, pipe in self.workers:
            pipe.send((function, args))
        answers = [answer(pipe) for _, pipe in self.workers]
        if any(answers):
            self.stop()
            pytest.fail("\n".join(filter(None, answers)), pytrace=False)


@pytest.fixture(scope="session")
def on_two_ranks(tmp_path_factory):
    ranks = Ranks(tmp_path_factory)
    yield ranks
    ranks.stop()
