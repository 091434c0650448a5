"""`help()` and `dir()` show every public name, and its docstring opens with an example."""

import ast
import doctest
import importlib
import inspect
import pydoc
import re

import pytest

PACKAGES = ["slicenn", "slicenn.torch", "slicenn.hf", "slicenn.mlx", "slicenn.mlx.lm"]
WITHOUT_EXAMPLE = {
    "RegionLike",  # a type alias, which can have no docstring
    "SlicedTensor.forward",  # this and the next are in their class's example
    "Valve.open",
    "RegionsCallback.on_train_begin",  # only a trainer calls these
    "RegionsCallback.on_save",
    "RegionsCallback.on_train_end",
}


def public(package):
    """The package, its names and their classes' own methods, each under its name."""
    found = {package.__name__: package}
    for name in package.__all__:
        found[name] = value = getattr(package, name)
        for method, member in vars(value).items() if inspect.isclass(value) else ():
            if not method.startswith("_") and inspect.isroutine(member):
                found[f"{name}.{method}"] = getattr(value, method)
    return found


def opening_example(value):
    """The code that follows a docstring's one-line summary, or "" if there is none."""
    _, _, rest = inspect.cleandoc(value.__doc__ or "").partition("\n")
    if rest.startswith("\nExamples:\n    >>> "):
        return "".join(example.source for example in doctest.DocTestParser().get_examples(rest))
    block = re.match(r"\n```py\n(.*?)```", rest, re.DOTALL)
    return block[1] if block else ""


@pytest.mark.parametrize("name", PACKAGES)
def test_every_docstring_opens_with_an_example(name):
    values = public(importlib.import_module(name))
    lacking = {key for key, value in values.items() if not ast.parse(opening_example(value)).body}
    assert lacking - WITHOUT_EXAMPLE == set()


@pytest.mark.parametrize("name", PACKAGES)
def test_help_and_dir_show_every_public_name(name):
    package = importlib.import_module(name)
    page = pydoc.render_doc(package, renderer=pydoc.plaintext)
    entries = re.findall(r"^    (?:class )?(\w+)(?:\(| = )", page, re.MULTILINE)
    assert set(package.__all__) <= set(entries) & set(dir(package))
