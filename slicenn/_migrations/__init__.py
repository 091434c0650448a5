"""Opens the pickles that releases 0.1 and 0.2 wrote, and converts their checkpoints' keys.

Such a pickle names private modules and classes, and `paths` makes those names resolve. `core`,
`torch` and `mlx` convert the state that it holds; each is imported only when a pickle asks for one
of its names. `origins` and `band_fingerprint` check old checksums. The samples that must keep
opening are in `tests/data`.
"""
