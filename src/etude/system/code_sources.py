"""Finds the text of the user's code, and of the user's other code that it relies on, without running any of it."""

import ast
import dis
import functools
import inspect
import linecache
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeAlias

from etude.system.secrets import without_secrets
from etude.system.user_code import copy_of, name_of, named_file

Source: TypeAlias = tuple[str, str]
"""The name of a file or an object, and its text. A file's bytes are read as Latin-1."""


def own_source(code: Any) -> Source | None:
    """Returns the text of a Python object, or of the file that a setting names."""
    with suppress(Exception):  # a function typed at a prompt has no source, and a file may have changed
        if getattr(code, "__name__", None) == "<lambda>":  # a lambda's source would be its whole line
            compiled = code.__code__
            constants = [value for value in compiled.co_consts if isinstance(value, str | int | float)]
            return name_of(code), repr((compiled.co_code, compiled.co_names, constants))
        if not isinstance(code, str):
            return name_of(code), inspect.getsource(_definition(code))
        if file := named_file(code):
            return _file_source(copy_of(file))
    return None


def sources_behind(code: Any) -> set[Source]:
    """Returns the code's own text, and that of the user's modules, functions and constants that it uses at any depth.

    Installed packages are left out. `code` is a Python object, `file.py:name` or `package.module:name`.
    """
    sources = set(filter(None, [own_source(code)]))
    if not isinstance(code, str):
        files = list(_files_used_by(code, sources, set()))
    elif file := named_file(code):
        files = [copy_of(file)]
    else:
        files = list(_module_files(code.partition(":")[0], _search_path(Path.cwd()))) if ":" in code else []
    folders, seen = _search_path(*(file.parent for file in files[:1]), Path.cwd()), set()
    while files:
        if (file := files.pop().resolve()) not in seen and file.is_file():
            seen.add(file)
            sources.add(_file_source(file))
            with suppress(SyntaxError, ValueError):
                files += _imports(ast.parse(file.read_bytes()), file.parent, folders)
    return sources


def _file_source(file: Path) -> Source:
    return file.name, file.read_bytes().decode("latin-1")


def _definition(code: Any) -> Any:
    return code if inspect.isroutine(code) or inspect.isclass(code) else type(code)


def _files_used_by(code: Any, sources: set[Source], seen: set[int]) -> Iterator[Path]:
    """Adds the user's functions, classes and constants that an object names to `sources`, and yields its modules."""
    if id(code) in seen:
        return
    seen.add(id(code))
    if isinstance(code, functools.partial):
        sources.update(_constants(f"the arguments of {name_of(code)}", dict(enumerate(code.args)) | code.keywords))
        yield from _files_used_by(code.func, sources, seen)
        return
    if isinstance(code, ModuleType):
        yield from filter(_is_users, map(Path, filter(None, [getattr(code, "__file__", None)])))
        return
    defined = inspect.unwrap(_definition(getattr(code, "__func__", code)))
    members = [member for kind in getattr(defined, "__mro__", ()) for member in vars(kind).values()] or [defined]
    for function in filter(inspect.isfunction, (getattr(member, "__func__", member) for member in members)):
        file = Path(function.__code__.co_filename)
        if not _is_users(file):
            continue
        sources.update(filter(None, [own_source(defined)]))
        enclosed = _enclosed_by(function)
        sources.update(_constants(f"the settings of {name_of(code)}", enclosed | _given_to(code)))
        for helper in filter(inspect.isfunction, enclosed.values()):
            yield from _files_used_by(helper, sources, seen)
        names = set(_names_in(function.__code__))
        for name in names & function.__globals__.keys():
            if callable(value := function.__globals__[name]) or isinstance(value, ModuleType):
                yield from _files_used_by(value, sources, seen)
            elif name.isupper() and _is_constant(value):
                sources.update(_constants(name, {name: value}))
            else:  # it may be a counter or a cache, so what counts is how it began
                sources.update(_assignments(name, file))
        for name in names - function.__globals__.keys():  # it may be imported inside the function
            with suppress(OSError, SyntaxError):
                if f"import {name}" in (text := inspect.getsource(function)) or f"from {name} import" in text:
                    yield from _module_files(name, _search_path(file.parent, Path.cwd()))


def _constants(name: str, values: dict[Any, Any]) -> Iterator[Source]:
    """Yields the text of each value that cannot change in place. A secret's value is left out."""
    for key, value in values.items():
        if _is_constant(value):
            yield name, ascii(without_secrets({key: value}))


def _enclosed_by(function: FunctionType) -> dict[str, Any]:
    """Returns the variables that a function takes from the one that made it, other than those that it assigns to."""
    assigned = {step.argval for step in dis.get_instructions(function.__code__) if step.opname == "STORE_DEREF"}
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            found[name] = cell.cell_contents
    return {name: value for name, value in found.items() if name not in assigned}


def _given_to(code: Any) -> dict[str, Any]:
    """Returns an object's attributes that are named as its constructor's parameters. Others may be its state."""
    owner = getattr(code, "__self__", code)
    if inspect.isroutine(owner) or inspect.isclass(owner) or not inspect.isfunction(type(owner).__init__):
        return {}
    parameters = inspect.signature(type(owner).__init__).parameters
    return {name: value for name, value in getattr(owner, "__dict__", {}).items() if name.lstrip("_") in parameters}


def _assignments(name: str, file: Path) -> Iterator[Source]:
    """Yields the statements at the top of a file, or of a notebook's cell, that give a global its value."""
    with suppress(SyntaxError, ValueError):
        for statement in ast.parse("".join(linecache.getlines(str(file)))).body:
            targets = getattr(statement, "targets", [getattr(statement, "target", None)])
            if isinstance(statement, ast.Assign | ast.AnnAssign) and name in map(ast.unparse, targets):
                yield name, ascii(without_secrets(ast.unparse(statement)))


def _names_in(compiled: CodeType) -> Iterator[str]:
    yield from compiled.co_names
    for inner in compiled.co_consts:
        yield from _names_in(inner) if isinstance(inner, CodeType) else ()


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, str | int | float)


def _imports(tree: ast.AST, beside: Path, folders: list[Path]) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (file for alias in node.names for file in _module_files(alias.name, folders))
        elif isinstance(node, ast.ImportFrom):
            within = [[beside, *beside.parents][: node.level][-1]] if node.level else folders
            for alias in node.names:
                yield from _module_files(".".join(filter(None, [node.module, alias.name])), within)


def _module_files(name: str, folders: Iterable[Path]) -> Iterator[Path]:
    """Yields the user's files that importing a dotted name would run."""
    parts = name.split(".")
    for folder in folders:
        places = (folder.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1))
        files = (file for place in places for file in (place / "__init__.py", place.with_name(f"{place.name}.py")))
        if found := [file for file in files if file.is_file()]:
            yield from filter(_is_users, found)
            return


def _search_path(*first: Path) -> list[Path]:
    return [folder for folder in (*first, *map(Path, sys.path)) if _is_users(folder)]


def _is_users(path: Path) -> bool:
    return not any(map(path.resolve().is_relative_to, _installed_folders()))


@functools.cache
def _installed_folders() -> list[Path]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return [Path(folder).resolve() for folder in (*folders, str(Path(__file__).parents[1]))]
