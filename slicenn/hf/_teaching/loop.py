"""The training loop: gradient accumulation, the optimizers, their schedule, and resuming."""

from __future__ import annotations

import hashlib
import itertools
import sys
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from slicenn._core.errors import SliceError
from slicenn._core.files.scratch import replace_file
from slicenn._core.progress import progress
from slicenn.hf._teaching.passages import Passage, shuffled
from slicenn.hf._teaching.token_region import TokenRegion

_WARM_UP, _SHORTEST_WARM_UP = 0.05, 5  # as a share of the steps, and in steps
_MOMENTUM = 0.9
_BIAS_RATE = 0.02
_SECONDS_BETWEEN_CHECKPOINTS = 30


class Objective(ABC):
    """What the rows should learn, and from which text."""

    region: TokenRegion
    passages: list[Passage]
    kept: list[Passage]  # on which the model should stay as it is
    seed: int
    optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer]
    step_tokens: int
    steps: int  # by default
    rate: float  # by default, as a share of the spread of a table's values
    state: dict[str, Tensor] = {}  # noqa: RUF012  # a step may replace it, but never changes it

    def schedule(self, steps: int) -> list[list[Passage]]:
        """The passages of each step."""
        return list(itertools.islice(shuffled(self.passages, self.step_tokens, self.seed), steps))

    def prepare(self, schedule: Sequence[Sequence[Passage]], batch_tokens: int) -> None:  # noqa: B027
        """Compute what all steps share. The rows have their starting values, even on resuming."""

    @abstractmethod
    def losses(self, batch: Sequence[Passage], step: int, batch_tokens: int) -> Iterator[Tensor]:
        """Parts of a step's loss. Each is freed before the next is made."""


class Muon(torch.optim.Optimizer):
    """torch's Muon with `match_rms_adamw`, but in float32, since a CPU may be slow in bfloat16.

    The gradients of a head's rows nearly all point one way. Muon evens the directions out.
    """

    def __init__(self, leaves: list[nn.Parameter]) -> None:
        super().__init__(leaves, {"lr": 0.0})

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
    steps: int | None,
    lr: float | None,
    batch_tokens: int | None,
    file: Path | None,
) -> None:
    """Train the region's leaves. The last arguments are those of `train_tokens`."""
    if not objective.passages:
        return
    region, steps = objective.region, steps or objective.steps
    schedule, leaves = objective.schedule(steps), region.leaves.values()
    batch_tokens = batch_tokens or sys.maxsize
    optimizers = {
        objective.optimizer([leaf]): lr or objective.rate * region.spread(table)
        for table, leaf in region.leaves.items()
        if leaf.dim() == 2
    }
    optimizers |= {torch.optim.Adam([leaf]): _BIAS_RATE for leaf in leaves if leaf.dim() != 2}
    settings = schedule, objective.kept, objective.seed, list(optimizers.values())
    checkpoint = Checkpoint(file, optimizers, settings)
    if checkpoint.step < steps:
        objective.prepare(schedule, min(batch_tokens, objective.step_tokens))
    objective.state = checkpoint.restore()
    remaining = range(checkpoint.step, steps)
    for step in progress(remaining, "Training tokens", steps, initial=checkpoint.step):
        state = objective.state
        try:
            for part in objective.losses(schedule[step], step, batch_tokens):
                part.backward()
        except KeyboardInterrupt:
            checkpoint.save(step, state)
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
            checkpoint.save(step + 1, objective.state)


class Checkpoint:
    """A file with the rows, the optimizers' state and the objective's after `step` steps of a run.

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
            self.save(0, {})  # a file that cannot be written is refused before the long work

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_CHECKPOINTS

    def save(self, step: int, state: dict[str, Tensor]) -> None:
        if self._file is not None:
            tensors = {f"objective.{name}": values for name, values in state.items()}
            for index, optimizer in enumerate(self._optimizers):
                named = {"rows": _leaf(optimizer), **optimizer.state[_leaf(optimizer)]}
                tensors |= {f"{index}.{name}": values for name, values in named.items()}
            tensors = {key: values.detach().cpu().contiguous() for key, values in tensors.items()}
            metadata = {"run": self._run, "step": str(step)}
            replace_file(self._file, lambda path: save_file(tensors, path, metadata))
        self._saved_at = time.monotonic()

    def restore(self) -> dict[str, Tensor]:
        """Set the rows and the optimizers. Returns the objective's state."""
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        if self._file is not None and self.step:
            for key, values in load_file(self._file).items():
                group, _, name = key.partition(".")
                groups[group][name] = values.clone()  # the file will be replaced
            for index, optimizer in enumerate(self._optimizers):
                state = groups[str(index)]
                _leaf(optimizer).detach().copy_(state.pop("rows"))
                optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: state}})
        return groups["objective"]


def _leaf(optimizer: torch.optim.Optimizer) -> nn.Parameter:
    return optimizer.param_groups[0]["params"][0]
