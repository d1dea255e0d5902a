"""The API reference lists every public name, and each has a docstring."""

import importlib
import inspect
import pkgutil
import re
import runpy
from dataclasses import fields, is_dataclass
from pathlib import Path

import pytest

import cmdpfast as cf

DOCS = Path(__file__).parent.parent / "docs"
LISTING = runpy.run_path(str(DOCS / "conf.py"))["LISTING"]
LISTED = {
    f"{module}:{name}": pkgutil.resolve_name(f"{module}:{name}")
    for module, names in LISTING.findall((DOCS / "api.md").read_text(encoding="utf-8"))
    for name in re.findall(r"`(\w+)`", names)
}


def list_public_objects(module):
    """What it exports or, if it does not say, the functions and classes that it defines."""
    names = getattr(module, "__all__", None) or [
        name
        for name, value in vars(module).items()
        if name[0] != "_" and getattr(value, "__module__", None) == module.__name__
    ]
    for value in (getattr(module, name) for name in names):
        yield from list_public_objects(value) if inspect.ismodule(value) else [value]


def test_every_public_name_is_listed_once():
    modules = [cf, *(importlib.import_module(f"cmdpfast.{name}") for name in cf._SUBMODULES)]
    assert set(LISTED.values()) == {
        value for module in modules for value in list_public_objects(module)
    }
    assert len(set(LISTED.values())) == len(LISTED)


@pytest.mark.parametrize("name", LISTED)
def test_it_has_a_docstring(name):
    value = LISTED[name]
    assert value.__doc__
    assert not value.__doc__.startswith(f"{value.__name__}(")  # as a dataclass makes up
    if not inspect.isclass(value):
        return
    own = [base for base in value.__mro__ if base.__module__.startswith("cmdpfast")]
    for member in {member for base in own for member in vars(base) if member[0] != "_"}:
        found = inspect.getattr_static(value, member)
        if hasattr(found, "__get__"):
            assert inspect.getdoc(getattr(value, member)), member
    told = " ".join(base.__doc__ or "" for base in own)
    for field in fields(value) if is_dataclass(value) else ():
        refused = field.name == "equal_to"  # by the risks, which inherit it
        assert field.name[0] == "_" or refused or field.name in told, field.name
