"""The API reference is generated from the docstrings, so they must be complete."""

import importlib
import inspect
import re
import typing
from pathlib import Path

import pytest

import reluode

DOCS = Path(__file__).parent.parent / "docs"


def names_in(module):
    """Its `__all__`, or else its functions and classes, but not those that it only uses."""
    if hasattr(module, "__all__"):
        return module.__all__
    homes = {name: getattr(value, "__module__", "") for name, value in vars(module).items()}
    return [name for name in homes if name[0] != "_" and homes[name].startswith(module.__name__)]


def public(module):
    for name in names_in(module):
        value = getattr(module, name)
        yield from (
            public(value) if inspect.ismodule(value) else [(f"{module.__name__}.{name}", value)]
        )


PUBLIC = dict([*public(reluode), *public(importlib.import_module("reluode.estimators"))])


def own_docstring(value):
    return inspect.cleandoc(vars(value).get("__doc__") or "")


def described(docstring):
    """The names that have an entry in a section Args or Attributes."""
    sections = re.findall(r"^(?:Args|Attributes):\n((?:    .*\n?)+)", docstring, re.M)
    return set(re.findall(r"^    \*{0,2}(\w+): \S", "".join(sections), re.M))


def undescribed(function, docstrings):
    known = {"self", "cls"}.union(*map(described, docstrings))
    return [p for p in inspect.signature(function).parameters if p[0] != "_" and p not in known]


def gaps(value):
    """The arguments that lack a description, and the methods that lack a docstring."""
    if not inspect.isclass(value):
        return undescribed(value, [inspect.getdoc(value)]) if value.__doc__ else ["its docstring"]
    ours = [base for base in value.__mro__ if base.__module__.startswith("reluode")]
    built = inspect.isfunction(value.__init__) or issubclass(value, tuple)
    protocol = getattr(value, "_is_protocol", False)
    found = undescribed(value, map(own_docstring, ours)) if built and not protocol else []
    # An override need not repeat what its protocol says.
    ours += [reluode.Construction] * hasattr(value, "propose")
    for name in dir(value):
        versions = [getattr(base, name) for base in ours if name in vars(base)]
        methods = [m for m in versions if inspect.isfunction(m) or inspect.ismethod(m)]
        # The tree methods belong to JAX, and scikit-learn generates the request methods.
        if methods and (name == "__call__" or not re.match(r"_|tree_|set_\w+_request", name)):
            docstrings = [inspect.cleandoc(method.__doc__ or "") for method in methods]
            found += [f"{name}({p})" for p in undescribed(methods[0], docstrings)]
            found += [] if any(docstrings) else [f"the docstring of {name}"]
    return found


def test_every_argument_is_described():
    assert {name: found for name, value in PUBLIC.items() if (found := gaps(value))} == {}


@pytest.mark.parametrize("docstring", ["Add x and y.", "Add.\n\nArgs:\n    x: Like y: a number."])
def test_an_argument_that_is_only_mentioned_is_not_described(docstring):
    assert "y" in undescribed(lambda x, y: x + y, [docstring])


def test_every_public_name_is_in_the_reference():
    pages = "".join(page.read_text(encoding="utf-8") for page in (DOCS / "api").glob("*.md"))
    assert set(PUBLIC) - set(re.findall(r"^::: (\S+)", pages, re.M)) == set()


def test_a_key_is_the_first_argument_of_a_sampler_or_else_0_by_default():
    defaults = {}
    for name, value in PUBLIC.items():
        if inspect.isfunction(value):
            parameters = inspect.signature(value).parameters
            if "key" in list(parameters)[1:]:
                defaults[name] = parameters["key"].default
    assert "reluode.steer" in defaults and reluode.Settings().key == 0
    assert {name for name, default in defaults.items() if default != 0} == set()


def library_types(annotation):
    """The library's own classes in an annotation, also within unions and containers."""
    if parts := typing.get_args(annotation):
        return {kind for part in parts for kind in library_types(part)}
    ours = inspect.isclass(annotation) and annotation.__module__.startswith("reluode")
    return {annotation} if ours else set()


def test_every_type_that_a_function_returns_is_public():
    returned = set()
    for name, value in PUBLIC.items():
        if callable(value) and not inspect.isclass(value):
            function = inspect.unwrap(value)
            annotation = inspect.signature(function).return_annotation
            assert annotation is not inspect.Signature.empty, name
            if isinstance(annotation, str):
                annotation = eval(annotation, vars(reluode) | function.__globals__)
            returned |= library_types(annotation)
    assert {reluode.Training, reluode.Steering, reluode.Control} <= returned
    public_types = {value for value in PUBLIC.values() if inspect.isclass(value)}
    hidden = {kind.__name__ for kind in returned - public_types}
    assert hidden == set()
