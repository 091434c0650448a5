"""Programs keep working: every public name and signature is pinned in `public_api.txt`."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import pytest

from slicenn import unpickle
from slicenn._core.reports.summary import Row
from slicenn.torch import Pattern, Snapshot, Summary, Valve

PACKAGES = ["slicenn.torch", "slicenn.hf", "slicenn.mlx", "slicenn.mlx.lm"]
# Public, since a pickled model or callback names the module that defines its class.
MODULES = {"lm", "layers", "gradients", "callback"}
RETURNED = [Pattern, Snapshot, Summary, Valve]  # users hold these, but never construct them


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    text = str(found.replace(parameters=bare, return_annotation=found.empty))
    return re.sub(r" at 0x\w+", "", text)


def members(prefix, cls):
    for name, member in vars(cls).items():
        if not name.startswith("_") and (inspect.isroutine(member) or isinstance(member, property)):
            arguments = "" if isinstance(member, property) else signature(getattr(cls, name))
            yield f"{prefix}.{name}{arguments}"


def public_api():
    for package in PACKAGES:
        module = importlib.import_module(package)
        for name in module.__all__:
            value, path = getattr(module, name), f"{package}.{name}"
            if value in RETURNED:
                yield path
            elif inspect.isclass(value):
                yield path + (signature(value) if "__init__" in vars(value) else "")
                yield from members(path, value)
            else:
                yield path + (signature(value) if callable(value) else "")
    for cls in RETURNED:
        yield from members(cls.__name__, cls)
    yield from (f"Row.{field.name}" for field in dataclasses.fields(Row))
    yield f"slicenn.unpickle{signature(unpickle)}"


def test_public_api_is_as_pinned():
    assert list(public_api()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_packages_show_nothing_else():
    for package in PACKAGES:
        module = importlib.import_module(package)
        shown = {name for name in vars(module) if not name.startswith("_")}
        assert shown - MODULES == set(module.__all__)


@pytest.mark.parametrize("package", ["slicenn", *PACKAGES])
def test_every_public_class_and_function_has_its_source(package):
    module = importlib.import_module(package)
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value) or inspect.isfunction(value):
            assert re.search(rf"^(class|def) {name}\b", inspect.getsource(value), re.MULTILINE)
