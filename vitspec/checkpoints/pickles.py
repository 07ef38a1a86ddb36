"""Read what torch.save wrote, with an empty stand-in for each object that is neither a tensor nor plain data.

Training scripts keep configs, scores and histories beside the weights. torch's safe loader refuses a file that holds
a class which it does not know, so it is given a stand-in under each such name. Nothing that the file names is ever
imported or called.
"""

import pickle
import re
import warnings
import zipfile
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from vitspec.errors import VitspecError

Global = tuple[str, str]  # a module, and a name in it

RESAVE = "If you trust the file, load it yourself and save only the weights: torch.save(model.state_dict(), FILE)."

# These would get stand-ins like any other, so safety does not rest on the lists. But no training script saves one by
# accident, and whoever holds such a file should be told before they load it in another way.
_SYSTEM_MODULES = ("os", "posix", "nt", "sys", "subprocess", "shutil", "socket", "importlib", "runpy", "pty", "ctypes")
_SYSTEM_BUILTINS = ("eval", "exec", "compile", "open", "__import__")
_LEGACY_PICKLES = 4  # before torch 1.6: a magic number, a version, facts of the system, and the content


class UnreadObject:
    """Takes the place of an object whose own class is never called. Each subclass has the name of such a class."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass

    def __repr__(self) -> str:
        return f"{type(self).__module__}.{type(self).__name__}"


class _NameLister(pickle.Unpickler):
    """A first pass, which builds no tensor. It lists the names in a pickle, and sees which of them hold items."""

    def __init__(self, file: Any, containers: dict[Global, type | None]) -> None:
        super().__init__(file, encoding="utf-8")
        self.containers = containers

    def persistent_load(self, storage: Any) -> None:
        return None

    def find_class(self, module: str, name: str) -> type:
        containers = self.containers
        containers.setdefault((module, name), None)

        class Filled(UnreadObject):
            """Notes whether the pickle fills objects of this class as it would a dict or a list."""

            def __setitem__(self, key: Any, value: Any) -> None:
                containers[module, name] = OrderedDict

            def extend(self, items: Any) -> None:
                containers[module, name] = list

            def __call__(self, *arguments: Any) -> UnreadObject:
                return self

        return Filled


def unpickled(path: Path) -> Any:
    """Return the content of a file from torch.save. Raises VitspecError if it is intact but cannot be read safely."""
    containers = _names_in(path)
    stand_ins: list[Any] = []
    for stored, container in containers.items():
        module, name = _in_python_3(stored)
        if _acts_on_the_system(module, name):
            raise pickled_code(path, f"{module}.{name}")
        # Protocol 2 has the names of Python 2, of which torch translates only some.
        for spelling in {stored, (module, stored[1]), (module, name)}:
            stand_ins.append(_stand_in(*spelling, container))
    with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            with path.open("rb") as file:  # given a path, torch would go by its suffix
                return torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, TypeError, ValueError, AttributeError) as error:
            messages = " ".join(str(warning.message) for warning in warned)
            protocol = re.search(r"pickle protocol (\d+)", messages)
            if "TorchScript archive" in str(error):
                raise pickled_code(path, "TorchScript archive") from None
            if protocol and "Unsupported operand" in str(error):
                raise VitspecError(
                    f"{path} is in pickle protocol {protocol[1]}, which torch cannot read without running code. "
                    + RESAVE
                ) from None
            unknown = _unknown_to_torch(containers)
            if unknown and not isinstance(error, RuntimeError):
                raise pickled_code(path, ", ".join(unknown)) from None
            raise


def pickled_code(path: Path, what: str) -> VitspecError:
    return VitspecError(f"{path} holds pickled code ({what}), which vitspec never runs. {RESAVE}")


def _names_in(path: Path) -> dict[Global, type | None]:
    """Return each class or function that the file names, with the kind of container that its objects are filled as."""
    containers: dict[Global, type | None] = {}
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        if is_zip:
            with zipfile.ZipFile(file) as archive:
                folder = archive.namelist()[0].partition("/")[0]
                with archive.open(f"{folder}/data.pkl") as content:
                    _NameLister(content, containers).load()
        elif _NameLister(file, containers).load() == torch.serialization.MAGIC_NUMBER:
            for _ in range(_LEGACY_PICKLES - 1):
                _NameLister(file, containers).load()
        else:
            raise VitspecError(f"{path} is a plain pickle, and not a file from torch.save. {RESAVE}")
    return containers


def _in_python_3(stored: Global) -> Global:
    """Return the module and the name that Python 3 has for what a pickle may name as Python 2 did."""
    if stored in NAME_MAPPING:
        return NAME_MAPPING[stored]
    module, name = stored
    return IMPORT_MAPPING.get(module, module), name


def _acts_on_the_system(module: str, name: str) -> bool:
    return module.partition(".")[0] in _SYSTEM_MODULES or (module == "builtins" and name in _SYSTEM_BUILTINS)


def _stand_in(module: str, name: str, container: type | None) -> type:
    """Make a class for torch to call in place of the named one. torch prefers its own, for the names it knows."""
    members: dict[str, Any] = {"__module__": module}
    if container:  # torch fills only the plain containers, and a table of any class may hold the weights
        members["__new__"] = lambda *arguments: container()
    return type(name, (UnreadObject,), members)


def _unknown_to_torch(names: dict[Global, type | None]) -> list[str]:
    """Return the names that a plain state_dict does not have."""
    usual = ("torch", "torch._utils", "torch._tensor", "torch.storage", "collections")
    return [f"{module}.{name}" for module, name in names if module not in usual]
