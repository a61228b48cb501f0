"""Lets a library write files in private, and then puts each in its place whole, on a disk or in a store."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tfpar.storage import paths, scratch
from tfpar.storage.objects import ObjectPath


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yields a private stand-in for `path`. What the block writes there, or beside it, then goes beside `path`."""
    path = path.absolute()
    home = paths.real(path).parent  # a rename stays on one disk
    paths.make_folder(home)
    with contextlib.ExitStack() as stack:
        near = None if paths.is_url(path) or paths.is_special(path) else _renaming_folder(home, stack)
        private = near or stack.enter_context(scratch.folder(Path(tempfile.gettempdir())))
        yield private / path.name
        for file in sorted(_files_in(private), key=lambda file: file.suffix == ".json"):  # an index comes last
            target = paths.real(path.parent / file.relative_to(private).as_posix())
            paths.make_folder(target.parent)
            if isinstance(target, ObjectPath):
                _upload(file, target)
            elif paths.is_special(target):
                _copy(file, target)
            elif near and target.parent == home:
                _rename(file, target)
            else:
                _move(file, target)


def spare_of(path: Path) -> Path:
    """Where the whole file is while `path` is written again, on a file system without rename."""
    path = paths.real(path)
    return path.with_name(f".spare-{path.name}")


def _renaming_folder(home: Path, stack: contextlib.ExitStack) -> Path | None:
    folder = stack.enter_context(scratch.folder(home))
    return folder if paths.create_by_renaming(folder.with_name("probe")) else None


def _files_in(folder: Path) -> Iterator[Path]:
    """`rglob` would pass over a folder that it cannot list."""
    for each in folder.iterdir():
        yield from _files_in(each) if each.is_dir() else [each]


def _upload(file: Path, target: ObjectPath) -> None:
    earlier = [upload for path, upload in target.open_uploads() if path == target]
    with open(file, "rb") as source, target.uploading() as copy:
        shutil.copyfileobj(source, copy)
    for upload in earlier:
        target.abort(upload)


def _move(file: Path, target: Path) -> None:
    """To what may be another file system."""
    with contextlib.ExitStack() as stack:
        if near := _renaming_folder(target.parent, stack):
            _rename(Path(shutil.move(file, near / "file", shutil.copyfile)), target)
            return
    if target.exists() and not paths.is_unfinished(target):
        _copy(file, spare_of(target))
    _copy(file, target)
    spare_of(target).unlink(missing_ok=True)


def _rename(file: Path, target: Path) -> None:
    paths.require_writable(target)
    with open(file, "rb") as opened:
        os.fsync(opened.fileno())
    paths.replace(file, target)
    paths.sync_folder(target.parent)


def _copy(file: Path, target: Path) -> None:
    with open(file, "rb") as source, paths.writing(target) as copy:
        shutil.copyfileobj(source, copy)
