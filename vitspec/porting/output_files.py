"""Where `convert` may write, and the writing: one file, or a folder for `from_pretrained`."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from vitspec.checkpoints.formats import file_at, shards_of
from vitspec.destinations import check_checkpoint_path, is_checkpoint_name, named_files
from vitspec.errors import VitspecError
from vitspec.files import write_whole
from vitspec.implementations.finding.names import repository_of
from vitspec.porting.messages import Request

Files = Mapping[Path, bytes]

_IN_A_FOLDER = ("model.safetensors", "config.json")


def is_folder(path: Path, target: Request) -> bool:
    return target.name.startswith("hf:") and not is_checkpoint_name(path)


def files_at(path: Path, target: Request) -> list[Path]:
    return [path / name for name in _IN_A_FOLDER] if is_folder(path, target) else [path]


def check_destination(path: Path, overwrite: bool, source: Request, target: Request) -> None:
    if is_folder(path, target):
        if path.exists() and not path.is_dir():
            raise VitspecError(f"{path} is not a folder. Name a folder, or a file that ends in .safetensors.")
    elif path.suffix != ".safetensors":
        raise VitspecError(
            f"The output is a safetensors file, so name it {path.stem or 'FILE'}.safetensors. "
            "Only for an hf: model can it be a folder."
        )
    inputs = list(files_read_by(source))
    if is_folder(path, target):
        inputs += files_read_by(target)
    for file in files_at(path, target):
        if file.exists() and not file.is_file():
            raise VitspecError(f"{file} is not a file. Name another.")
        check_checkpoint_path(file, inputs)
    for file in files_at(path, target):
        if file.exists() and not overwrite:
            raise VitspecError(f"{file} exists. Name another output, or add --force to replace it.")


def write_files(files: Files) -> None:
    """Write all the files, and read each back. If one cannot be written, no new file or folder is left."""
    folders = {path.parent for path in files} if len(files) > 1 else set()
    new = [path for path in (*files, *folders) if not path.exists()]
    try:
        for path, content in files.items():
            write_whole(path, content)
            if path.read_bytes() != content:
                path.unlink()
                raise VitspecError(f"{path} did not read back as it was written, and was removed. Check the disk.")
    except BaseException:  # Ctrl-C too
        for path in new:
            with suppress(OSError):
                if path.is_dir():
                    path.rmdir()
                else:
                    path.unlink()
        raise


def files_read_by(request: Request) -> Iterator[Path]:
    yield from named_files(request.name, request.settings)
    repository = repository_of(request.name)
    if repository and isinstance(repository.place, Path):
        yield repository.place / "config.json"
        yield from _files_of(repository.place)
    if request.checkpoint:
        yield from _files_of(request.checkpoint.path)


def _files_of(checkpoint: Path) -> Iterator[Path]:
    yield checkpoint
    with suppress(VitspecError):  # which is told when it is read
        file = file_at(checkpoint)
        yield file
        if file.suffix == ".json":
            yield from shards_of(file)
