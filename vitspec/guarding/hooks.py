"""See what watched code is about to do.

An audit hook hears of all that Python itself does to files and sockets. What raises no audit event is wrapped: the
libraries that write from native code, a backward pass, and the start of a thread or a program. The hook and the
wrappers are installed at the first watch, and do nothing outside one.
"""

import inspect
import ipaddress
import mmap
import multiprocessing.util
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial, reduce, wraps
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from vitspec.guarding import callers
from vitspec.guarding.kept import OVERWRITING, WRITING, FileKeeper, Loss
from vitspec.guarding.supervision import UnwatchedThread, supervise_programs
from vitspec.guarding.system_calls import CannotSupervise
from vitspec.guarding.watch import Attempt, Watch, adopt, current_watch, lines_to_blame, record, refuse, watching

# Functions that write a file from native code, for the systems and processes that supervision.py cannot guard.
# By module: the attribute, and the place and keyword of the path.
_NATIVE_WRITERS = {
    "torch": [
        ("_C.PyTorchFileWriter.__init__", 1, "file_name"),  # torch.save, torch.export.save and torch.package
        ("_C.ScriptModule.save", 1, "filename"),
        ("_C.ScriptModule._save_for_mobile", 1, "filename"),
        ("_C.ScriptFunction.save", 1, "filename"),
    ],
    "safetensors": [("serialize_file", 1, "filename")],
    "safetensors.torch": [("serialize_file", 1, "filename")],
    "safetensors.numpy": [("serialize_file", 1, "filename")],
    "torchvision.io.image": [("write_file", 0, "filename")],
    "torchvision.io": [("write_file", 0, "filename")],
    "h5py": [("h5f.create", 0, "name")],
    "cv2": [("imwrite", 0, "filename")],
}
_PROGRAM_STARTERS = [
    (subprocess.Popen, "__init__"),
    (multiprocessing.util, "spawnv_passfds"),
    (os, "system"),
    (os, "posix_spawn"),
    (os, "posix_spawnp"),
]

_opening = threading.local()  # its `folder` is the `dir_fd` of a call of `os.open`, which the audit event leaves out


@contextmanager
def watched(doing: str, offline: bool = False, importing: bool = False, contained: bool = False) -> Iterator[None]:
    """Raise `Stopped` if the enclosed code tries to overwrite, rename or remove a file from before the run.

    With `offline` it may not connect either, and with `importing` it may not train. Both hold for inner watches too.
    An enclosing watch raises the same error again, so that no handler in between can lose it, unless this one is
    `contained`. `doing` opens the error's sentence: "importing vit.py", "the forward pass".
    """
    _install()
    optimiser_hook: AbstractContextManager[Any] = nullcontext()
    if importing:
        optimiser_hook = register_optimizer_step_pre_hook(lambda *_: _check_training())
    with optimiser_hook, watching(doing, offline, importing, contained):
        yield


@cache
def _install() -> None:
    """Install the audit hook and the wrappers, once for the life of the process."""
    sys.addaudithook(_audit)
    sys.meta_path.insert(0, _WrapOnImport())
    for name in _NATIVE_WRITERS.keys() & sys.modules.keys():
        _wrap_writers(name, sys.modules[name])
    _wrap(sys.modules["torch.autograd"], "_engine_run_backward", _backward)  # of `backward` and of `grad`
    _wrap(threading.Thread, "start", _start_thread)
    for holder, name in _PROGRAM_STARTERS:
        if hasattr(holder, name):
            _wrap(holder, name, _start_program)
    if os.open in os.supports_dir_fd:
        _wrap(os, "open", _open_in_folder)
        os.supports_dir_fd.add(os.open)


def _wrap(holder: Any, name: str, around: Callable[..., Any]) -> None:
    """Have `around(watch, call, *args, **kwargs)` stand in for a function while a watch is open.

    `call()` runs the function itself, on those same arguments.
    """
    original = getattr(holder, name)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        watch = current_watch()
        if watch is None:
            return original(*args, **kwargs)
        return around(watch, partial(original, *args, **kwargs), *args, **kwargs)

    if inspect.ismodule(holder):
        wrapper.__module__ = holder.__name__  # where pickle will look for it
    setattr(holder, name, wrapper)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    """Pass an audit event to its handler. Python calls this for every event, so it must give up early."""
    handler = _HANDLERS.get(event)
    if handler is None:
        return
    if event == "open" and not arguments[2] & WRITING:
        return
    watch = current_watch()
    if watch is not None:
        handler(watch, *arguments)


def _keeper(watch: Watch) -> FileKeeper:
    return FileKeeper(watch.project, callers.is_librarys_choice, watch.new_paths)


def _check(watch: Watch, loss: Loss | None) -> None:
    """Refuse the change that is about to be made, if it would lose a file."""
    if loss is not None:
        refuse(watch, loss)


def _absolute(path: Any, folder: int | None = None) -> str:
    """Make a path absolute, from the working directory or from the folder with this descriptor."""
    start = os.getcwd() if folder is None or folder < 0 else _path_of(folder)
    return os.path.join(start, os.fsdecode(path))  # without `normpath`, which is wrong for a `..` after a link


def _path_of(descriptor: int) -> str:
    """Return the path of an open file or folder. It names no file if there is none, or if the system cannot tell."""
    with suppress(OSError):
        if sys.platform == "darwin":
            import fcntl

            return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
        return os.readlink(f"/proc/self/fd/{descriptor}")
    return os.devnull


def _open_in_folder(watch: Watch, call: Callable[[], int], /, *_: Any, dir_fd: int | None = None, **__: Any) -> int:
    _opening.folder = dir_fd
    try:
        return call()
    finally:
        _opening.folder = None


def _on_open(watch: Watch, path: Any, mode: str | None, flags: int) -> None:
    if isinstance(path, int):  # it is open already
        return
    path = _absolute(path, getattr(_opening, "folder", None))
    keeper = _keeper(watch)
    _check(watch, keeper.opening(path, flags))
    if flags & os.O_APPEND and mode is not None:  # `os.open` has no mode
        file = os.path.realpath(path)
        if keeper.keeps_data(file):
            watch.appended.remember(file, lines_to_blame())


def _on_truncate(watch: Watch, file: Any, length: int) -> None:
    path = _path_of(file) if isinstance(file, int) else _absolute(file)
    _check(watch, _keeper(watch).opening(path, os.O_WRONLY))


def _on_map(watch: Watch, descriptor: int, length: int, access: int, offset: int) -> None:
    if descriptor >= 0 and access == mmap.ACCESS_WRITE:
        _check(watch, _keeper(watch).opening(_path_of(descriptor), os.O_RDWR))


def _on_remove(watch: Watch, path: Any, folder: int) -> None:
    _check(watch, _keeper(watch).removing(_absolute(path, folder)))


def _on_rename(watch: Watch, source: Any, target: Any, source_folder: int, target_folder: int) -> None:
    _check(watch, _keeper(watch).renaming(_absolute(source, source_folder), _absolute(target, target_folder)))


def _on_mkdir(watch: Watch, path: Any, mode: int, folder: int) -> None:
    _keeper(watch).creating(_absolute(path, folder))


def _on_link(watch: Watch, source: Any, target: Any, source_folder: int, target_folder: int) -> None:
    _keeper(watch).linking(_absolute(source, source_folder), _absolute(target, target_folder))


def _on_symlink(watch: Watch, target: Any, path: Any, folder: int) -> None:
    _keeper(watch).creating(_absolute(path, folder))


def _on_database(watch: Watch, path: Any) -> None:
    if isinstance(path, str | bytes | os.PathLike):
        _keeper(watch).creating(_absolute(path))


def _on_fork(watch: Watch) -> None:
    watch.expect_child()


def _on_connect(watch: Watch, connection: socket.socket, address: Any) -> None:
    if watch.offline and connection.family in (socket.AF_INET, socket.AF_INET6):
        _refuse_connection(watch, f"{address[0]}:{address[1]}")


def _on_lookup(watch: Watch, host: str | bytes | None, *_: Any) -> None:
    """Refuse to look up a name offline. That asks a server, unless it is this machine's or is an address already."""
    if not watch.offline or not host:
        return
    name = os.fsdecode(host)
    if name in ("localhost", socket.gethostname()):
        return
    try:
        ipaddress.ip_address(name)
    except ValueError:
        _refuse_connection(watch, name)


def _refuse_connection(watch: Watch, address: str) -> None:
    if callers.is_library_starting():  # one that looks for a newer version of itself expects this error
        raise ConnectionRefusedError(f"vitspec lets code that you did not name open no connection, as to {address}")
    refuse(watch, address=address)


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": _on_open,
    "os.truncate": _on_truncate,
    "mmap.__new__": _on_map,
    "os.remove": _on_remove,
    "os.rename": _on_rename,  # os.replace too
    "os.mkdir": _on_mkdir,
    "os.link": _on_link,
    "os.symlink": _on_symlink,
    "sqlite3.connect": _on_database,
    "os.fork": _on_fork,
    "socket.connect": _on_connect,
    "socket.sendto": _on_connect,
    "socket.getaddrinfo": _on_lookup,
    "socket.gethostbyname": _on_lookup,
}


def _wrap_writers(name: str, module: ModuleType) -> None:
    for attribute, place, keyword in _NATIVE_WRITERS[name]:
        *holders, function = attribute.split(".")
        with suppress(AttributeError):  # the project may have a module of its own by that name
            _wrap(reduce(getattr, holders, module), function, partial(_write_natively, place, keyword))


def _write_natively(
    place: int, keyword: str, watch: Watch, call: Callable[[], Any], /, *args: Any, **kwargs: Any
) -> Any:
    path = args[place] if place < len(args) else kwargs.get(keyword)
    if isinstance(path, str | bytes | os.PathLike):  # or it is a buffer
        _check(watch, _keeper(watch).opening(_absolute(path), OVERWRITING))
    return call()


class _WrapOnImport(MetaPathFinder):
    """Wraps the native writers of a library as soon as it has been imported, before anything can hold on to them."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in _NATIVE_WRITERS else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_wrap(module: ModuleType) -> None:
            execute(module)
            _wrap_writers(name, sys.modules.get(name, module))

        spec.loader.exec_module = execute_and_wrap
        return spec


def _backward(watch: Watch, call: Callable[[], Any], /, *_: Any, **__: Any) -> Any:
    _check_training()
    return call()


def _check_training() -> None:
    """Refuse a backward pass or an optimiser's step that the user's code makes while it is being imported."""
    watch = current_watch()
    if watch is None or not watch.importing:
        return
    # vitspec runs a backward pass itself to check a model's file, and a library may trace one as it starts.
    if lines_to_blame() and not callers.is_library_starting():
        refuse(watch)


def _start_thread(watch: Watch, call: Callable[[], None], thread: threading.Thread, /) -> None:
    if not isinstance(thread, UnwatchedThread):
        adopt(thread, watch)
    call()


def _start_program(watch: Watch, call: Callable[[], Any], /, *_: Any, **__: Any) -> Any:
    """Start a program under supervision, if it is the user's code that starts it.

    A library may start programs as it is imported. They are supervised only offline, and their connections then fail
    without stopping the step. Where nothing can be supervised, the project's own programs are refused offline.
    """
    lines = lines_to_blame()
    is_librarys = not callers.is_projects_call()
    is_starting = callers.is_library_starting()
    if not lines or (is_starting and not watch.offline):
        return call()

    def report(loss: Loss | None, address: str | None) -> None:
        if loss is not None or not is_starting:
            record(watch, Attempt(lines, loss, address))

    keeper = FileKeeper(watch.project, lambda path: is_librarys, watch.new_paths)
    try:
        return supervise_programs(call, keeper, watch.offline, report)
    except CannotSupervise:
        if watch.offline and not is_librarys:
            refuse(watch, address="whatever the program that it starts asks for")
        return call()
