"""Paths of the package data and the cache directory, and atomic file writes."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_DATA_DIRECTORY = (
    _PACKAGE_DIRECTORY / "_data"
    if (_PACKAGE_DIRECTORY / "_data").is_dir()
    else _PACKAGE_DIRECTORY.parent
)

GRAMMAR_PATH = _DATA_DIRECTORY / "grammar" / "gnn.lark"
SPECS_DIRECTORY = _DATA_DIRECTORY / "specs"


def get_cache_directory() -> Path:
    import platformdirs

    return Path(os.environ.get("GNNSPEC_CACHE") or platformdirs.user_cache_dir("gnnspec"))


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` if the block succeeds.

    Symlinks are followed, and the permissions of an existing file are preserved.
    """
    resolved_path = Path(os.path.realpath(path))
    if resolved_path.exists() and not resolved_path.is_file():
        raise OSError(errno.EISDIR, "the path is a directory or a device, not a file", str(path))
    resolved_path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = resolved_path.with_name(
        f".{path.stem}.{secrets.token_hex(4)}.partial{path.suffix}"
    )
    mode = resolved_path.stat().st_mode & 0o777 if resolved_path.exists() else None
    try:
        temporary_path.touch(0o666 if mode is None else 0o600)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if mode is not None:
            temporary_path.chmod(mode)
        temporary_path.replace(resolved_path)
    except OSError as error:
        if error.filename in (None, str(temporary_path)):
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)
