"""The name by which `_io/store.py` imports `locations.set_at`."""

from slicenn.mlx._storage.locations import set_at as store

__all__ = ["store"]
