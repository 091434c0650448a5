"""Opens the pickles that releases 0.1 and 0.2 wrote, which name private modules and classes.

`paths` makes those names resolve. `core`, `torch` and `mlx` convert the state that such a pickle
holds; each is imported only when a pickle asks for one of its names. The samples that they must
open are in `tests/data`.
"""
