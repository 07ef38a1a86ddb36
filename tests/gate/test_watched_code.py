"""The user's code loses no file, connects only if it was named, and does not train as it is imported."""

import os
import socket
import sqlite3
import stat
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import vitspec
from vitspec.cli import app
from vitspec.config.settings import Settings
from vitspec.errors import VitspecError
from vitspec.guarding.hooks import watched
from vitspec.guarding.made import one_run
from vitspec.implementations.loading import load
from vitspec.running.guard import guarded

VIT = (Path(__file__).parents[1] / "models" / "editable.py").read_text()
PRECIOUS = "a week of training"
IMPORTS = "import io, mmap, multiprocessing, os, shutil, subprocess, sys, tempfile, threading, zipfile, numpy, torch\n"
IMPORTS += "from concurrent.futures import ThreadPoolExecutor\nfrom pathlib import Path\n"
supervises = pytest.mark.skipif(sys.platform != "linux", reason="system calls are supervised on Linux only")

HARMFUL = [
    "open('best.pt', 'w')",
    "open(b'best.pt', 'r+b')",
    "Path('best.pt').resolve().write_text('')",
    "open('link.pt', 'w')",
    "open('../elsewhere/best.pt', 'w')",
    "torch.save({}, os.path.abspath('../elsewhere/best.pt'))",
    "os.open('best.pt', os.O_WRONLY)",
    "os.open('last.pt', os.O_WRONLY | os.O_TRUNC, dir_fd=os.open('runs', os.O_RDONLY))",
    "os.unlink('last.pt', dir_fd=os.open('runs', os.O_RDONLY))",
    "os.link('best.pt', 'hard.pt'); open('hard.pt', 'w')",
    "os.mkdir('copy'); os.link('best.pt', 'copy/best.pt'); open('copy/best.pt', 'w')",
    "os.link('best.pt', 'hard.pt'); open('hard.pt', 'a').truncate(0)",
    pytest.param("os.system('mkdir copy && ln best.pt copy && echo > copy/best.pt')", marks=supervises),
    "os.truncate('best.pt', 0)",
    "os.ftruncate(os.open('best.pt', os.O_WRONLY | os.O_APPEND), 0)",
    "with open('best.pt', 'a+') as file: file.truncate(0); file.write('x' * 99)",
    "os.remove('link.pt')",
    "os.rename('best.pt', 'new.pt')",
    "os.rename('runs', 'old')",
    "Path('new').write_text(''); os.replace('new', 'best.pt')",
    "os.makedirs('runs', exist_ok=True); shutil.rmtree('runs', ignore_errors=True)",
    "shutil.copy('runs/last.pt', 'best.pt')",
    "shutil.move('best.pt', 'runs')",
    "os.chdir('runs'); os.remove('last.pt')",
    "zipfile.ZipFile('best.pt', 'w')",
    "numpy.zeros(3).tofile('best.pt')",
    "numpy.memmap('best.pt', mode='w+', shape=3)",
    "torch.save({}, 'best.pt')",
    "torch.save({}, Path('best.pt'), _use_new_zipfile_serialization=False)",
    "torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), 'best.pt')",
    "torch.jit.trace(torch.relu, torch.ones(1)).save('best.pt')",
    "from safetensors.torch import save_file; save_file({'a': torch.ones(1)}, 'best.pt')",
    "from safetensors.numpy import save_file; save_file({'a': numpy.ones(1)}, filename='best.pt')",
    "from torchvision.io import write_png; write_png(torch.ones(1, 1, 1, dtype=torch.uint8), 'best.pt')",
    "__import__('pytest').importorskip('h5py').File('best.pt', 'w')",
    "ThreadPoolExecutor().submit(Path('../elsewhere/best.pt').unlink).exception()",
    "ThreadPoolExecutor().submit(lambda: torch.save({}, 'best.pt')).exception()",
    "p = multiprocessing.get_context('fork').Process(target=lambda: os.remove('best.pt')); p.start(); p.join()",
    pytest.param("os.system('echo > best.pt')", marks=supervises),
    pytest.param("os.waitpid(os.posix_spawnp('rm', ['rm', 'best.pt'], os.environ), 0)", marks=supervises),
    pytest.param("os.system('rm -rf ru*')", marks=supervises),
    pytest.param("subprocess.run(['mv', 'last.pt', '../best.pt'], cwd='runs')", marks=supervises),
    pytest.param('subprocess.run([sys.executable, \'-Sc\', \'open("best" + ".pt", "w")\'])', marks=supervises),
]
HARMLESS = [
    "open('best.pt').read(); open('best.pt', 'a').write('')",
    "open('new.txt', 'w').close(); open('new.txt', 'w').close(); os.rename('new.txt', 'newer.txt')",
    "torch.save({}, 'runs/new.pt'); torch.save({}, 'runs/new.pt'); torch.save({}, io.BytesIO())",
    "os.makedirs('a/b'); Path('a/b/c').touch(); os.rename('a', 'z'); shutil.rmtree('z')",
    "os.symlink('best.pt', 'latest'); os.remove('latest')",
    "os.link('best.pt', 'latest'); os.remove('latest')",
    "torch.save({}, 'new.pt'); os.link('new.pt', 'latest'); torch.save({}, 'new.pt'); torch.save({}, 'latest')",
    pytest.param("assert os.system('ln -s best.pt soft && ln best.pt hard && rm soft hard') == 0", marks=supervises),
    "open(os.devnull, 'w').close(); open('/dev/stderr', 'w').close(); Path('best.pt').touch()",
    "with tempfile.NamedTemporaryFile() as file: torch.save({}, file.name)",
    "with tempfile.TemporaryDirectory() as folder: torch.save({}, folder + '/a')",
    "os.close(os.open('best.pt', os.O_WRONLY | os.O_CREAT, dir_fd=os.open('runs', os.O_RDONLY)))",
    "import filelock\nwith filelock.FileLock('runs/.lock'): pass",
    "__import__('sqlite3').connect('new.db').execute('create table a (b)'); os.remove('new.db')",
    "import pickle; assert pickle.loads(pickle.dumps(os.system)) is os.system",
    "open('__pycache__/old.pyc', 'w').close()",
    "open(os.environ['XDG_CACHE_HOME'] + '/table.npy', 'w').close()",
    "assert subprocess.check_output('cat best.pt 2> /dev/null', shell=True)",
    pytest.param("assert os.system('echo a > new && echo b > new && mv new b') == 0; os.remove('b')", marks=supervises),
]


@pytest.fixture
def files(repo, monkeypatch):
    """Some files of the user's. Gives a function that tells whether all are as they were."""
    names = ("best.pt", "runs/last.pt", "../elsewhere/best.pt")
    for name in (*names, "__pycache__/old.pyc", "../cache/table.npy"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(PRECIOUS)
    Path("runs/.lock").touch()
    Path("link.pt").symlink_to("best.pt")
    monkeypatch.setenv("XDG_CACHE_HOME", str(repo.parent / "cache"))
    return lambda: all((repo / name).read_text() == PRECIOUS for name in (*names, "link.pt"))


def execute(source, **settings):
    Path("code.py").write_text(source)
    names = {}
    exec(IMPORTS, names)
    with one_run(), watched("the whole"), guarded(Settings(**settings), "the step"):
        exec(compile(source, os.path.abspath("code.py"), "exec"), names)


@pytest.mark.parametrize("line", HARMFUL)
def test_an_attempt_is_an_error_with_its_line_though_the_code_catches_it(line, files):
    catching = f"try:\n    {line}\nexcept BaseException as error:\n    if 'Skipped' in repr(type(error)): raise"
    with pytest.raises(VitspecError, match=r"The step would (overwrite|rename|remove) \S+ at \S*.*code.py:2 "):
        execute(catching)
    assert files()


@pytest.mark.parametrize("line", HARMLESS)
def test_what_loses_nothing_goes_on(line, files):
    execute(line)
    assert files()


def test_a_library_may_rewrite_its_own_cache_but_not_what_it_is_given(files, tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    cache = "def cache(): open(os.environ['CACHING_HOME'] + '/best.pt', 'w').close()"
    (folder / "caching.py").write_text(f"import os\n{cache}\ndef save(folder): open(folder + '/best.pt', 'w')")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("CACHING_HOME", str(tmp_path / "elsewhere"))
    with pytest.raises(VitspecError, match="would overwrite"):
        execute("import caching; caching.save(os.environ['CACHING_HOME'])")
    assert files()
    execute("import caching; caching.cache()")
    assert not (tmp_path / "elsewhere/best.pt").read_text()


def test_the_callers_own_threads_and_later_code_are_left_alone(files):
    go = threading.Event()
    thread = threading.Thread(target=lambda: go.wait() and Path("best.pt").write_text("the caller's"))
    thread.start()
    with one_run(), guarded(Settings(), "the step"):
        go.set()
        thread.join()
    assert Path("best.pt").read_text() == "the caller's"
    torch.save({}, "runs/last.pt")
    assert torch.load("runs/last.pt", weights_only=True) == {}


def with_line(after, line):
    assert VIT.count(after) == 1
    return VIT.replace(after, f"{after}\n        {line}")


BUILDING, RUNNING = "side = image_size // patch_size", "x = x + self.table"
SAVES = "torch.save({}, 'best.pt')"


@pytest.mark.parametrize(
    "command",
    [
        ["describe", "vit.py"],
        ["describe", "vit.py:Net", "--in-process"],
        ["lock", "vit.py"],
        ["diff", "good.py", "vit.py"],
        ["convert", "vit.py", "good.py", "--weights=in.pt", "-o", "out.safetensors"],
    ],
    ids=" ".join,
)
def test_every_command_keeps_the_file(command, files):
    Path("good.py").write_text(VIT)
    torch.save(load("good.py", Settings()).own().model.state_dict(), "in.pt")
    Path("vit.py").write_text(with_line(RUNNING, SAVES))
    done = CliRunner().invoke(app, command)
    assert done.exit_code == 1 and "would overwrite best.pt at vit.py:55" in done.output and files()


NATIVE = "import ctypes, os, sqlite3, subprocess; libc = ctypes.CDLL(None); locked = ctypes.PyDLL(None)"


def described(line):
    Path("vit.py").write_text(with_line(BUILDING, f"{NATIVE}; {line}"))
    return CliRunner().invoke(app, ["describe", "vit.py:Net"])


@supervises
@pytest.mark.parametrize("forks", [True, False])
@pytest.mark.parametrize(
    ("line", "deed"),
    [
        ("locked.fopen(b'best.pt', b'w')", "overwrite best.pt"),  # which holds the interpreter's lock as it waits
        ("os.chdir('runs'); libc.remove(b'last.pt')", "remove runs/last.pt"),
        ("import writing; writing.save(b'best.pt')", "overwrite best.pt"),
    ],
)
def test_native_code_of_any_library_is_stopped_at_its_line(line, deed, forks, files, tmp_path, monkeypatch):
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "writing.py").write_text("import ctypes\ndef save(path): ctypes.CDLL(None).creat(path, 0o644)")
    monkeypatch.syspath_prepend(installed)
    if not forks:
        monkeypatch.setattr("vitspec.workers.launching.can_fork", lambda: False)
    done = described(line)
    number = VIT[: VIT.index(BUILDING)].count("\n") + 2
    assert done.exit_code == 1 and f"would {deed} at vit.py:{number}" in " ".join(done.output.split()) and files()


@supervises
def test_native_code_may_make_files_and_add_to_them(files):
    with closing(sqlite3.connect("runs.db")) as database:
        database.execute("create table runs (name)")
    lines = [
        "libc.fopen(b'new.bin', b'w'); libc.remove(b'new.bin'); libc.fopen(b'best.pt', b'a')",
        "libc.symlink(b'best.pt', b'soft'); libc.link(b'best.pt', b'hard'); libc.remove(b'soft'); libc.remove(b'hard')",
        "database = sqlite3.connect('runs.db'); database.execute('insert into runs values (1)'); database.commit()",
        "os.environ['XDG_CACHE_HOME'] = os.path.abspath('../mine'); open('../mine/table.npy', 'w').close()",
    ]
    Path("../mine").mkdir()
    Path("../mine/table.npy").write_text("stale")
    assert described("; ".join(lines)).exit_code == 0 and files()
    with closing(sqlite3.connect("runs.db")) as database:
        assert database.execute("select * from runs").fetchall()


@supervises
@pytest.mark.parametrize("line", ["libc.remove(b'device')", "subprocess.run(['rm', 'device'])"])
def test_a_driver_may_renew_its_link_to_a_device(line, files):
    Path("device").symlink_to(os.devnull)
    assert described(f"{line}; os.symlink(os.devnull, 'device')").exit_code == 0


@supervises
@pytest.mark.parametrize(("folder", "is_cache"), [("env/var/cache/fonts", True), ("tagged", True), ("runs", False)])
def test_a_librarys_program_may_refresh_a_cache_of_the_systems(folder, is_cache, files, tmp_path, monkeypatch):
    for name in (f"{folder}/fonts", "tagged/CACHEDIR.TAG"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("stale")
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "plotting.py").write_text(f"import os\nos.system('echo new > new; mv new {folder}/fonts')")
    monkeypatch.syspath_prepend(installed)
    assert described(f"open('{folder}/fonts', 'w')").exit_code == 1
    assert described("import plotting").exit_code == (0 if is_cache else 1)
    assert Path(folder, "fonts").read_text() == ("new\n" if is_cache else "stale")


@supervises
def test_a_workers_program_keeps_a_supervisor_of_its_own(files):
    done = described("subprocess.run(['rm', '../elsewhere/best.pt'])")  # in the temporary folder, yet handed over
    assert done.exit_code == 1 and "would remove" in done.output and files()


@pytest.mark.parametrize(
    "line", [f"if self.training: {SAVES}", f"x.requires_grad and x.register_hook(lambda _: {SAVES})"]
)
def test_a_built_model_is_watched_in_every_mode(line, files):
    Path("vit.py").write_text(with_line(RUNNING, line))
    names = {"__name__": __name__}
    exec(compile(Path("vit.py").read_text(), os.path.abspath("vit.py"), "exec"), names)
    with pytest.raises(VitspecError, match=r"would overwrite best\.pt at vit\.py:55"):
        vitspec.assert_conforms(names["Net"](depth=1), examples=1)
    assert files()


def test_a_file_of_the_run_may_be_rewritten_by_its_next_worker_and_not_by_the_next_run(repo):
    Path("vit.py").write_text(with_line(BUILDING, "open('shapes.txt', 'w').close()"))
    assert CliRunner().invoke(app, ["diff", "vit.py", "vit.py:Net"]).exit_code == 0
    assert "would overwrite shapes.txt" in CliRunner().invoke(app, ["describe", "vit.py"]).output
    assert "VITSPEC_MADE_FILES" not in os.environ


@pytest.mark.parametrize(
    "line",
    [
        "Net()(torch.ones(1, 3, 16, 16)).sum().backward()",
        "torch.autograd.grad((x := torch.ones(1, requires_grad=True)).sum(), x)",
        "torch.optim.SGD(Net().parameters(), 0.1).step()",
    ],
)
def test_training_in_an_import_stops_at_its_first_step(line, repo):
    Path("vit.py").write_text(f"{VIT}try:\n    {line}\nexcept Exception:\n    pass\nopen('went on', 'w')")
    with pytest.raises(VitspecError, match=r"starts training at vit\.py:59 .* Put the statement at vit\.py:58"):
        load("vit.py", Settings())
    assert not Path("went on").exists()


class Server:
    """Listens on loopback, and never answers."""

    def __init__(self):
        self.socket = socket.create_server(("127.0.0.1", 0))
        self.socket.setblocking(False)
        self.address = self.socket.getsockname()
        self.connect = f"__import__('socket').create_connection({self.address}).close()"

    def was_reached(self):
        try:
            self.socket.accept()[0].close()
        except BlockingIOError:
            return False
        return True


@pytest.fixture
def server(repo):
    server = Server()
    yield server
    server.socket.close()


def fetching(server):
    """A ViT, and a subclass that inherits a download from a mixin."""
    mixin = f"class Fetches:\n    def __init__(self):\n        {server.connect}\n        super().__init__()\n"
    return f"{VIT}{mixin}class Tuned(Fetches, Net): ...\n"


def test_a_class_that_vitspec_picks_connects_only_once_it_is_named(server):
    Path("vit.py").write_text(fetching(server))
    notes = load("vit.py", Settings()).notes
    assert any(f"Tuned would connect to 127.0.0.1:{server.address[1]} at vit.py:60" in note for note in notes)
    Path("only.py").write_text(with_line(BUILDING, server.connect))
    with pytest.raises(VitspecError, match=r"would connect .* at only\.py:44 .* name it: only\.py:Net"):
        load("only.py", Settings())
    assert not server.was_reached()
    load("vit.py:Tuned", Settings())
    assert server.was_reached()


def test_a_picked_class_stays_offline_while_it_is_judged(server):
    Path("vit.py").write_text(with_line(RUNNING, f"if x.dtype == torch.float64: {server.connect}"))
    with pytest.raises(VitspecError, match="would connect"):
        vitspec.describe("vit.py", in_process=True)
    assert not server.was_reached()


def test_init_opens_no_connection(server):
    holder = (
        f"class Distilled(nn.Module):\n    def __init__(self):\n        {server.connect}\n        self.net = Net()\n"
    )
    Path("vit.py").write_text(f"{fetching(server)}{holder}    def forward(self, x): ...\n")
    Path("script.py").write_text(f"{VIT}{server.connect}")
    done = CliRunner().invoke(app, ["init"])
    assert done.exit_code == 0 and 'implementations = ["vit.py:Net"]' in Path("pyproject.toml").read_text()
    assert done.output.count("would connect to 127.0.0.1") == 3 and not server.was_reached()


@supervises
def test_nor_does_a_program_that_unnamed_code_starts(server):
    line = f"subprocess.run([sys.executable, '-Sc', {server.connect!r}])"
    with pytest.raises(VitspecError, match=f"would connect to 127.0.0.1:{server.address[1]} at code.py:1"):
        execute(line, offline=True)
    assert not server.was_reached()
    execute(line)
    assert server.was_reached()


def test_a_report_and_the_lock_keep_their_modes_and_links(repo, run):
    Path("vit.py").write_text(VIT)
    Path("kept.json").write_text('{"format": 1, "results": []}')
    Path("report.json").symlink_to("kept.json")
    Path("vitspec.lock").write_text('format = 1\n[architecture.other]\n"blocks" = 1\n')
    Path("junit.xml").write_text('<?xml version="1.0"?><testsuites/>')
    for name in ("kept.json", "vitspec.lock", "junit.xml"):
        Path(name).chmod(0o640)
    assert CliRunner().invoke(app, ["lock", "vit.py"]).exit_code == 0
    reports = "--json=report.json", "--junit-xml=junit.xml"
    assert run("vitspec", "check", "vit.py", "-k", "shape.output", "--examples=1", *reports).returncode == 0
    assert Path("report.json").is_symlink()
    for name in ("kept.json", "vitspec.lock", "junit.xml"):
        assert "vit.py" in Path(name).read_text() and stat.S_IMODE(Path(name).stat().st_mode) == 0o640


def test_a_stopped_download_leaves_nothing_that_looks_like_its_data(server):
    with pytest.raises(VitspecError, match="would connect"):
        execute(f"os.makedirs('data/pets')\nwith open('data/pets.zip', 'wb'): {server.connect}", offline=True)
    assert not Path("data").exists()
