"""Opens the pickles that releases 0.1 and 0.2 wrote, and converts their checkpoints' keys.

Such a pickle names private modules and classes, and `paths` makes those names resolve.
`torch` and `mlx` convert the state that it holds; each is imported only when a pickle asks for one
of its names. `band_fingerprint` checks old files, and `zeroed_rest` mends old checkpoints. The
samples that must keep opening are in `tests/data`.
"""
