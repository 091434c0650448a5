"""Pickles of release 0.2 name this module."""

from slicenn._migrations.paths import old_names

__getattr__ = old_names(__name__)
