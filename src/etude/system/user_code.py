"""Loads objects from the user's own files and modules, and explains why one does not load."""

import ast
import functools
import hashlib
import importlib
import importlib.util
import os
import random
import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from etude.errors import UserError, did_you_mean
from etude.system.secrets import scrubbed

_FRAMEWORKS = {"verl": "verl or EasyR1", "swift": "ms-swift", "trl": "TRL", "open_r1": "Open R1"}
_SWIFT_SCAFFOLDING = {"ORM", "AsyncORM", "orms"}

# A file runs as etude.system.user_code._<its folder, in hex>.<its file name>@<a digest of its text>. The name shadows
# nothing and makes relative imports work. It also says where the file is, so that a process pool which the file
# starts can import it.
__path__: list[str] = []
_PREFIX = f"{__name__}._"
_COPIES = "ETUDE_CODE_COPIES"


class _UserFileFinder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        encoded_folder, _, leaf = name.removeprefix(_PREFIX).partition(".")
        if not name.startswith(_PREFIX) or (leaf and "@" not in leaf):
            return None
        folder = os.fsdecode(bytes.fromhex(encoded_folder))
        if leaf:
            stem = leaf.rpartition("@")[0].replace(":", ".")
            return importlib.util.spec_from_file_location(name, Path(folder, f"{stem}.py"))
        package = ModuleSpec(name, None)
        package.submodule_search_locations = [folder]
        return package


sys.meta_path.append(_UserFileFinder)


def named_file(spec: str) -> Path | None:
    """Returns the file named in `file.py` or `file.py:name`, or None if `spec` names no file."""
    source = spec if spec.endswith(".py") else spec.rpartition(":")[0]
    return Path(source).expanduser() if source.endswith(".py") else None


def stands_for_python_object(setting: object) -> bool:
    """True if `setting` is the placeholder that a saved config holds in place of a Python object."""
    return isinstance(setting, str) and re.fullmatch(r"<callable .+>|<object \S+>", setting) is not None


def load_object(spec: str) -> object:
    """Loads the object that `file.py:name` or `package.module:name` names. The name may be dotted."""
    source, _, name = spec.rpartition(":")
    if not source or not name or spec.endswith(".py"):
        raise UserError(f"{spec} names no object. Write file.py:name or package.module:name.")
    found: object = load_module(source)
    for attribute in name.split("."):
        if not hasattr(found, attribute):
            known = [key for key in dir(found) if not key.startswith("_") and callable(getattr(found, key, None))]
            advice = did_you_mean(attribute, known) if known else "It defines no function or class."
            raise UserError(f"{source} has no {name}. {advice}")
        found = getattr(found, attribute)
    return found


def load_setting(key: str, source: object, form: str, built_in: Mapping[str, str]) -> Any:
    """Returns the object that a setting holds, or loads the one that it names.

    The name is a key of `built_in`, or a path like `form`, which error messages show as the example.
    """
    if not isinstance(source, str):
        return source
    if stands_for_python_object(source):
        raise UserError(f"{key}: {source} was a Python object. Pass it again, or write {form}.")
    if source not in built_in and ":" not in source:
        raise UserError(f"{key}: write {form}, not {source}. {did_you_mean(source, built_in)}")
    try:
        return load_object(built_in.get(source, source))
    except UserError as error:
        raise UserError(f"{key}: {error}") from error


def load_module(source: str) -> ModuleType:
    """Loads a `.py` file, or imports a module by name."""
    file = copy_of(Path(source).expanduser()).resolve() if source.endswith(".py") else None
    if file is not None and not file.is_file():
        neighbours = [path.name for path in file.parent.glob("*.py")]
        advice = f" {did_you_mean(file.name, neighbours)}" if neighbours else ""
        if ".py:" in source and "," in source:
            advice = ' Several go in brackets, as in "[a.py:f, b.py:g]".'
        raise UserError(f"There is no file {file}.{advice}")
    # Last on the path, so that the user's helpers are found and their math.py or random.py shadows nothing.
    folder = str(Path.cwd() if file is None else file.parent)
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    try:
        return importlib.import_module(source) if file is None else _run_file(file)
    except SyntaxError as error:
        raise UserError(f"{error.filename or source}, line {error.lineno}: syntax error: {error.msg}.") from error
    except ModuleNotFoundError as error:
        raise UserError(_explain_missing_module(source, file, error)) from error
    except (Exception, SystemExit) as error:
        raise UserError(f"{source} raised an error while loading:\n{user_traceback(error)}") from error


def code_beside(files: Iterable[Path]) -> dict[str, bytes]:
    """Maps paths to contents, for these files and for the modules and packages beside them, which they may import."""
    found = set()
    for file in filter(Path.exists, files):
        packages = (mark.parent for mark in file.parent.glob("*/__init__.py"))
        found |= {*file.parent.glob("*.py"), *(module for package in packages for module in package.rglob("*.py"))}
    return {str(path): path.read_bytes() for path in found if path.is_file()}


def use_copies(code: Mapping[str, bytes], folder: Path) -> None:
    """Writes copies of the user's code to `folder`, for a machine that may lack the originals.

    This process and the processes that it starts then load a copy wherever the original is missing.
    """
    os.environ[_COPIES] = str(folder)
    for path, content in code.items():
        copy = folder.joinpath(*Path(path).parts[1:])
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content)


def copy_of(file: Path) -> Path:
    """Returns the file, or the copy that `use_copies` made of it if this machine lacks the original."""
    copy = Path(os.environ.get(_COPIES, ""), *file.parts[1:])
    return copy if _COPIES in os.environ and copy.is_file() and not file.exists() else file


def user_traceback(error: BaseException) -> str:
    """Formats the traceback, starting at the first frame that is not Etude's own or the import system's."""
    report = traceback.TracebackException.from_exception(error)
    ours = (str(Path(__file__).parents[1] / "_")[:-1], str(Path(importlib.__file__).parent), "<frozen importlib")
    while report.stack and report.stack[0].filename.startswith(ours):
        del report.stack[0]
    return scrubbed("".join(report.format()).rstrip())


def qualified_name(code: object) -> str:
    while isinstance(code, functools.partial):
        code = code.func
    named: Any = code if hasattr(code, "__qualname__") else type(code)
    return f"{named.__module__}.{named.__qualname__}"


def name_of(code: object) -> str:
    return qualified_name(code).rpartition(".")[2].strip("<>")


def seed_generators(seed: int) -> None:
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


@contextmanager
def generators_restored() -> Iterator[None]:
    """Restores the global generators of `random` and NumPy when the block ends."""
    numpy = sys.modules.get("numpy")
    state, numpy_state = random.getstate(), numpy.random.get_state() if numpy else None
    try:
        yield
    finally:
        random.setstate(state)
        if numpy:
            numpy.random.set_state(numpy_state)


@contextmanager
def seeded_generators(seed: int) -> Iterator[None]:
    with generators_restored():
        seed_generators(seed)
        yield


def _run_file(file: Path) -> ModuleType:
    """Runs a file as a module, once for each version of its text."""
    code = file.read_bytes()
    package = importlib.import_module(_PREFIX + bytes(file.parent).hex())
    name = f"{package.__name__}.{file.stem.replace('.', ':')}@{hashlib.blake2b(code, digest_size=6).hexdigest()}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # Not through the loader, whose bytecode cache misses an edit made within the same second.
        exec(compile(code, str(file), "exec"), module.__dict__)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _explain_missing_module(source: str, file: Path | None, error: ModuleNotFoundError) -> str:
    missing = error.name or ""
    package = missing.partition(".")[0]
    if file is None and f"{source}.".startswith(f"{missing}."):
        return f"There is no module {missing}. Install it, or give the path of a .py file."
    if not missing or missing.startswith(_PREFIX):
        return f"{source} imports a module that is not beside it:\n{user_traceback(error)}"
    if package not in _FRAMEWORKS:
        return f"{source} needs the module {missing}, which is not installed. Install it, or remove the import."
    cause = f"{source} imports {package} ({_FRAMEWORKS[package]}), its old framework, which is not installed here."
    edits = _edits_that_drop_swift(file.read_bytes()) if file is not None and package == "swift" else []
    if edits:
        return "\n  ".join(
            [f"{cause} Etude needs no base class or registry. Name the class as file.py:Class, and", *edits]
        )
    return f"{cause} Copy the helpers that it uses into the file and remove the import, or install the framework."


def _edits_that_drop_swift(code: bytes) -> list[str]:
    """Lists the edits that make an ms-swift plugin run without ms-swift.

    The list is empty if the plugin uses more of ms-swift than a base class, the registry and the logger.
    """
    edits = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import) and any(alias.name.partition(".")[0] == "swift" for alias in node.names):
            return []
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "swift":
            if any(alias.asname or alias.name not in {*_SWIFT_SCAFFOLDING, "get_logger"} for alias in node.names):
                return []
            edits.append((node.lineno, f"delete `{ast.unparse(node)}`"))
        elif isinstance(node, ast.Assign) and ast.unparse(node).startswith("orms["):
            edits.append((node.lineno, f"delete `{ast.unparse(node)}`"))
        elif isinstance(node, ast.ClassDef):
            bases = _SWIFT_SCAFFOLDING.intersection(map(ast.unparse, node.bases))
            edits += [(node.lineno, f"delete the base class `{base}` of {node.name}") for base in sorted(bases)]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "get_logger":
            edits.append((node.lineno, "use `logging.getLogger()` for `get_logger()`"))
    return [f"line {line}: {edit}" for line, edit in sorted(edits)]
