"""Runs each docstring's examples with the names that its own file imports.

A public function or class has its package as its `__module__`, so doctest finds it there.
"""

import inspect
import pkgutil

import pytest


def _globals_of_its_file(value):
    """A class is traced to its file through one of its methods."""
    if inspect.isclass(value):
        methods = filter(inspect.isfunction, vars(value).values())
        value = next((m for m in methods if m.__module__ == value.__module__), None)
    return getattr(inspect.unwrap(value), "__globals__", {})


def pytest_itemcollected(item):
    if isinstance(item, pytest.DoctestItem):
        documented = pkgutil.resolve_name(item.name)
        if inspect.isclass(documented) or inspect.isroutine(documented):
            item.dtest.globs.update(_globals_of_its_file(documented))
