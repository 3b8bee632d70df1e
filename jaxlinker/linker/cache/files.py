"""Writing a file so that no reader ever sees a part of it."""

import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is complete. The umask limits `mode`."""
    draft = path.with_name(f"{path.name[:100]}.{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "xb", opener=partial(os.open, mode=mode)) as file:
            yield file
        os.replace(draft, path)
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def overwriting(path: Path) -> Iterator[BinaryIO]:
    """`replacing` for a user's path, with the manners of ``open(path, "wb")``.

    It follows a link, keeps a file's owner and permissions, and refuses one that is read-only.
    """
    try:
        old = path.stat() if path.exists() else None
        if old is not None and not stat.S_ISREG(old.st_mode):  # A pipe or a device must stay one.
            with open(path, "wb") as file:
                yield file
            return
        if old is not None:
            os.close(os.open(path, os.O_WRONLY))
        with replacing(Path(os.path.realpath(path)), 0o666 if old is None else 0o600) as draft:
            if old is not None and hasattr(os, "fchown"):
                for owner in ((-1, old.st_gid), (old.st_uid, -1)):
                    with suppress(OSError):
                        os.fchown(draft.fileno(), *owner)
                os.fchmod(draft.fileno(), stat.S_IMODE(old.st_mode))
            yield draft
            draft.flush()
            os.fsync(draft.fileno())
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
