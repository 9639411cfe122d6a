"""Imports a user's function, and says where their code failed."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.machinery import SourceFileLoader
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from rlhf.core.errors import InputError, first_line

_OUR_FOLDER = str(Path(__file__).parent)
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


def load_function(location: str) -> Callable[..., Any]:
    """`location` is `file.py:name` or `package.module:name`."""
    source, _, name = location.rpartition(":")
    if not source or not name or name.endswith(".py"):
        raise InputError(f"Write reward.function as file.py:name or package.module:name, not '{location}'.")
    path = Path(source).expanduser()
    is_file = path.suffix == ".py" or not all(part.isidentifier() for part in source.split("."))
    if "<" in name or source.startswith("<") or path.parent.name.startswith("ipykernel"):
        raise InputError(
            f"The reward {name} was an object in a Python program, and cannot be imported. Pass it again, "
            "as in rlhf.eval(run_dir, reward=function), or set reward.function to file.py:name."
        )
    if is_file and not path.is_file():
        raise InputError(f"The reward file {path.absolute()} does not exist. Check reward.function.")
    try:
        with _importable(path.resolve().parent if is_file else Path.cwd()):
            module = _import_file(path.resolve()) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot import the reward {source}: {describe_failure(error)}") from error
    try:
        function = attrgetter(name)(module)
    except AttributeError:
        found = ", ".join(_functions_defined_in(module)) or "none"
        raise InputError(f"{source} has no '{name}'. Its functions: {found}.") from None
    if not callable(function):
        raise InputError(
            f"{location} is of type {type(function).__name__}; reward.function needs a function."
        )
    return function


def source_code(function: Callable[..., Any]) -> str:
    """Empty where it cannot be had."""
    function = function.func if isinstance(function, partial) else function
    try:
        return inspect.getsource(function if inspect.isroutine(function) else type(function))
    except (OSError, TypeError, SyntaxError):
        return ""


def describe_failure(error: BaseException) -> str:
    """The exception and where it was raised; for one from a library, the user's line that led there too."""
    summary = f"{type(error).__name__}: {first_line(error)}" if str(error) else type(error).__name__
    if isinstance(error, SyntaxError) and error.filename and Path(error.filename).is_file():
        return f"{type(error).__name__}: {error.msg} ({error.filename}, line {error.lineno})"
    places = [
        f"{frame.filename}, line {frame.lineno}"
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((_OUR_FOLDER, "<frozen importlib", importlib.__file__))
    ]
    if not places:
        return summary
    own_places = [place for place in places if not place.startswith((*_LIBRARY_FOLDERS, "<frozen"))]
    if own_places and own_places[-1] != places[-1]:
        return f"{summary} ({places[-1]}, called from {own_places[-1]})"
    return f"{summary} ({places[-1]})"


def signature_of(error: BaseException) -> str:
    """Its type and where it was raised. Its message may differ from batch to batch."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} {frame.filename}:{frame.lineno}"


@contextmanager
def _importable(folder: Path) -> Iterator[None]:
    """First on the path while loading, then last, so that a `datasets.py` there hides no library from us."""
    entry = str(folder)
    sys.path.insert(0, entry)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        if entry in sys.path:
            sys.path.remove(entry)
        if entry not in sys.path:
            sys.path.append(entry)


def _import_file(path: Path) -> ModuleType:
    # Named by content: the parts of a sum share one import, and an edited file is read afresh.
    name = "rlhf_reward_" + hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]
    if name not in sys.modules:
        loader = SourceFileLoader(name, str(path))
        spec = importlib.util.spec_from_loader(name, loader)
        assert spec is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)  # dataclasses and pickle look it up there
        try:
            loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _functions_defined_in(module: ModuleType) -> list[str]:
    functions = inspect.getmembers(module, inspect.isfunction)
    return [name for name, function in functions if function.__module__ == module.__name__]
