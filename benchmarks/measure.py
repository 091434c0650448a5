"""Interleaved timing, and peak tensor memory."""

import gc
import itertools
import random
import statistics
import time

import torch

PATIENCE = 10


def seconds(step, device, repeats=1):
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return (time.perf_counter() - start) / repeats


def interleave(steps, device, rounds):
    """Each method's times. Every round runs every method once, in a fresh order.

    A short step is repeated for about 20 ms, after one untimed call that warms the caches. Long
    ones stop early, after three rounds and `PATIENCE` seconds.
    """
    repeats = {}
    for name, step in steps.items():
        once = seconds(step, device)
        once = once if once > 1 else min(seconds(step, device), seconds(step, device))
        repeats[name] = max(1, round(0.02 / once))
    times, shuffler = {name: [] for name in steps}, random.Random(0)
    deadline = time.perf_counter() + PATIENCE
    for number in range(rounds):
        if number >= 3 and time.perf_counter() > deadline:
            break
        for name in shuffler.sample(list(steps), len(steps)):
            if repeats[name] > 1:
                seconds(steps[name], device)
            times[name].append(seconds(steps[name], device, repeats[name]))
    return times


def compare(builds, device, rounds, times=3):
    """As `interleave`, over several builds, since where memory lands shifts a time."""
    results = {name: [] for name in builds}
    for _ in range(times):
        gc.collect()
        steps = {name: build() for name, build in builds.items()}
        for name, found in interleave(steps, device, rounds).items():
            results[name] += found
        del steps
    return results


def ratio(times, floor):
    """The median, over rounds, of a time over the floor's in the same round."""
    return statistics.median(a / b for a, b in zip(times, floor, strict=True))


def peak_bytes(build, device):
    """The most tensor memory in use during a step: weights, optimizer state and activations.

    `build` must allocate all that its step uses.
    """
    gc.collect()
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        step = build()
        step()
        gc.collect()
        with torch.profiler.record_function("measured step"):
            step()
    events = profile.profiler.kineto_results.events()
    start = next(event.start_ns() for event in events if event.name() == "measured step")
    changes = sorted(
        (event.start_ns(), event.nbytes())
        for event in events
        if event.name() == "[memory]" and event.device_type().name.lower() == device.type
    )
    totals = itertools.accumulate(size for _, size in changes)
    return max(total for (when, _), total in zip(changes, totals, strict=True) if when >= start)
