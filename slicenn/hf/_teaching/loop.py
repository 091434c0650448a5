"""The training loop: gradient accumulation, the optimizers, their schedule, and resuming."""

from __future__ import annotations

import hashlib
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from slicenn._core.errors import SliceError
from slicenn._core.files.scratch import replace_file
from slicenn._core.progress import progress
from slicenn.hf._teaching.passages import Passage, batches
from slicenn.hf._teaching.region import TokenRegion

_WARM_UP, _SHORTEST_WARM_UP = 0.05, 5  # as a share of the steps, and in steps
_MOMENTUM = 0.9
_BIAS_RATE = 0.02
_SECONDS_BETWEEN_CHECKPOINTS = 30


class Objective(Protocol):
    """What the rows should learn, and from which text."""

    passages: Sequence[Passage]
    kept: Sequence[Passage]  # on which the model should stay as it is
    seed: int
    step_tokens: int
    steps: int  # by default
    rate: float  # by default, as a share of the spread of a table's values

    def optimizer(self, leaf: nn.Parameter) -> torch.optim.Optimizer: ...

    def prepare(self, schedule: Sequence[Sequence[Passage]], batch_tokens: int) -> None:
        """Compute the targets that all steps share. The rows still have their starting values."""

    def losses(self, batch: Sequence[Passage], step: int, batch_tokens: int) -> Iterator[Tensor]:
        """Parts of a step's loss. Each is freed before the next is made."""


class Muon(torch.optim.Optimizer):
    """torch's Muon with `match_rms_adamw`, but in float32, since a CPU may be slow in bfloat16.

    The gradients of a head's rows nearly all point one way. Muon evens the directions out.
    """

    def __init__(self, leaf: nn.Parameter) -> None:
        super().__init__([leaf], {"lr": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (leaf,), lr = self.param_groups[0]["params"], self.param_groups[0]["lr"]
        momentum = self.state[leaf].setdefault("momentum", torch.zeros_like(leaf))
        update = (leaf.grad + _MOMENTUM * momentum.mul_(_MOMENTUM).add_(leaf.grad)).float()
        wide = update.T if len(update) > update.shape[1] else update
        wide /= wide.norm().clamp(min=1e-20)
        for _ in range(5):  # Newton-Schulz steps, which bring every singular value near one
            gram = wide @ wide.T
            wide.copy_(3.4445 * wide + (2.0315 * gram @ gram - 4.775 * gram) @ wide)
        leaf -= lr * 0.2 * max(leaf.shape) ** 0.5 * update


def train(
    objective: Objective,
    region: TokenRegion,
    steps: int | None,
    lr: float | None,
    batch_tokens: int | None,
    file: Path | None,
) -> None:
    """Train the region's leaves. The last arguments are those of `train_tokens`."""
    if not objective.passages:
        return
    steps, batch_tokens = steps or objective.steps, batch_tokens or objective.step_tokens
    source = batches(objective.passages, objective.step_tokens, objective.seed)
    schedule, leaves = list(itertools.islice(source, steps)), region.leaves.values()
    optimizers = {
        objective.optimizer(leaf): lr or objective.rate * region.spread(table)
        for table, leaf in region.leaves.items()
        if leaf.dim() == 2
    }
    optimizers |= {torch.optim.Adam([leaf]): _BIAS_RATE for leaf in leaves if leaf.dim() != 2}
    settings = schedule, objective.kept, objective.seed, list(optimizers.values())
    checkpoint = Checkpoint(file, optimizers, settings)
    if checkpoint.step < steps:
        objective.prepare(schedule, batch_tokens)
    checkpoint.restore()
    remaining = range(checkpoint.step, steps)
    for step in progress(remaining, "Training tokens", steps, initial=checkpoint.step):
        try:
            for part in objective.losses(schedule[step], step, batch_tokens):
                part.backward()
        except KeyboardInterrupt:
            checkpoint.save(step)
            raise
        gradients = [leaf.grad for leaf in leaves if leaf.grad is not None]
        if not all(gradient.isfinite().all() for gradient in gradients):
            raise SliceError(
                f"the gradient at step {step + 1} is not finite, so the rows were put back. Lower "
                "lr, or load the model in bfloat16 or float32."
            )
        share = min((step + 1) / max(_WARM_UP * steps, _SHORTEST_WARM_UP), 1) * (1 - step / steps)
        for optimizer, rate in optimizers.items():
            optimizer.param_groups[0]["lr"] = share * rate
            if _leaf(optimizer).grad is not None:
                optimizer.step()
            optimizer.zero_grad()
        if step + 1 == steps or checkpoint.is_due:
            checkpoint.save(step + 1)


class Checkpoint:
    """A file with the rows and the optimizers' state after `step` steps of one particular run.

    `settings` and the rows' start values identify the run. Any other run's file is ignored.
    """

    def __init__(
        self, file: Path | None, optimizers: Iterable[torch.optim.Optimizer], settings: object
    ) -> None:
        self._file, self._optimizers = file, list(optimizers)
        digest = hashlib.sha256(repr(settings).encode())
        for optimizer in self._optimizers:
            digest.update(_leaf(optimizer).detach().float().cpu().numpy().tobytes())
        self._run, self._saved_at, self.step = digest.hexdigest(), time.monotonic(), 0
        if file is not None and file.is_file():
            try:
                with safe_open(file, "pt") as saved:
                    metadata = saved.metadata() or {}
            except SafetensorError:
                metadata = {}
            if "run" not in metadata:
                raise SliceError(f"{file}: train_tokens() did not write it. Name another file.")
            self.step = int(metadata["step"]) if metadata["run"] == self._run else 0
        if not self.step:
            self.save(0)  # a file that cannot be written is refused before the long work

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_CHECKPOINTS

    def save(self, step: int) -> None:
        if self._file is not None:
            tensors = {key: values.detach().cpu().contiguous() for key, values in self._tensors()}
            metadata = {"run": self._run, "step": str(step)}
            replace_file(self._file, lambda path: save_file(tensors, path, metadata))
        self._saved_at = time.monotonic()

    def restore(self) -> None:
        if not self.step:
            return
        with safe_open(self._file, "pt") as saved:
            for index, optimizer in enumerate(self._optimizers):
                keys = (key for key in saved.keys() if key.startswith(f"{index}."))  # noqa: SIM118
                state = {key.partition(".")[2]: saved.get_tensor(key).clone() for key in keys}
                _leaf(optimizer).detach().copy_(state.pop("rows"))
                optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: state}})

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        for index, optimizer in enumerate(self._optimizers):
            leaf = _leaf(optimizer)
            for name, values in {"rows": leaf, **optimizer.state[leaf]}.items():
                yield f"{index}.{name}", values


def _leaf(optimizer: torch.optim.Optimizer) -> nn.Parameter:
    return optimizer.param_groups[0]["params"][0]
