"""The one private attribute of MLX that saving an adapter reads."""

from __future__ import annotations

import mlx.nn as nn


def dropout_rate(dropout: nn.Dropout) -> float:
    """The layer keeps only the share that it lets through."""
    return round(1 - dropout._p_1, 12)
