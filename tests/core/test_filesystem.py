"""Tests for `write_atomically`, which gnnspec uses for every output file."""

import errno

import pytest

from gnnspec.core.filesystem import write_atomically


def test_follows_symlinks_and_preserves_permissions(tmp_path):
    private, link = tmp_path / "private.csv", tmp_path / "latest.csv"
    private.write_text("old")
    private.chmod(0o640)
    link.symlink_to(private)
    with write_atomically(link) as temporary_path:
        assert not temporary_path.stat().st_mode & 0o007
        temporary_path.write_text("new")
    assert link.is_symlink() and private.read_text() == "new"
    assert private.stat().st_mode & 0o777 == 0o640


def test_enospc_reports_the_path_and_preserves_the_existing_file(tmp_path):
    (path := tmp_path / "out.csv").write_text("old")
    with pytest.raises(OSError, match=r"out\.csv"), write_atomically(path) as temporary_path:
        temporary_path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_rejects_directory_path(tmp_path):
    with pytest.raises(OSError, match="not a file"), write_atomically(tmp_path):
        pass
