"""The run directory layout and its crash-safe write protocol.

Training writes to `unfinished/`, then moves the files to the run directory, `run.json` last. A
directory that contains `run.json` is therefore always one complete run.
"""

import json
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gnnspec.core.filesystem import write_atomically
from gnnspec.inference.records import Run, RunConfig, RunError, parse_record
from gnnspec.runtime.metadata import find_external_data_files

SPEC = "spec"
WEIGHTS = "weights.safetensors"
ONNX = "model.onnx"
METRICS = "metrics.json"
REPORT = "report.html"
MANIFEST = "run.json"
SPLIT_RECORDS = "splits"
_RUN_ENTRIES = (SPEC, WEIGHTS, ONNX, METRICS, REPORT, MANIFEST)
_UNFINISHED = "unfinished"


def read_run(directory: Path, *required_paths: str) -> Run:
    """Read the manifest and verify the checksums of the paths under `required_paths`."""
    if (directory / MANIFEST).is_file():
        run = parse_record(Run, (directory / MANIFEST).read_bytes(), directory / MANIFEST)
        for name, checksum in run.checksums.items():
            if name.startswith((MANIFEST, *required_paths)):
                _verify_checksum(directory / name, checksum)
        return run
    if (directory / _UNFINISHED).is_dir():
        raise RunError(
            f"{directory}: this run has not finished\n"
            "help: if it was interrupted, rerun its `gnnspec train` command with --resume"
        )
    if (first_member := list_member_runs(directory)[0]) != directory:
        raise RunError(
            f"{directory} is an ensemble, but one run is required\n"
            f"help: pass one of its members, such as {first_member}"
        )
    reason = f"it has no {MANIFEST}" if directory.exists() else "it does not exist"
    raise RunError(f"{directory} is not a run: {reason}")


def check_not_run_file(path: Path) -> None:
    """Raise `RunError` if `path` is a checksummed file of a finished run."""
    resolved_path = path.resolve()
    if resolved_path.name in _RUN_ENTRIES and resolved_path.with_name(MANIFEST).is_file():
        raise RunError(f"{path} is part of a trained run\nhelp: pass another file to -o")


def get_member_directory(ensemble_directory: Path, seed: int) -> Path:
    return ensemble_directory / f"seed-{seed}"


def list_member_runs(path: Path) -> list[Path]:
    """Return the runs of an ensemble directory in seed order, or else `path` itself."""
    members = [member for member in path.glob("seed-*/") if member.name[5:].isdecimal()]
    if not members or (path / MANIFEST).exists():
        return [path]
    return sorted(members, key=lambda member: int(member.name[5:]))


def _verify_checksum(path: Path, checksum: int) -> None:
    if not path.is_file():
        raise RunError(f"{path}: the file is missing")
    if _compute_checksum(path) != checksum:
        help_text = (
            "\nhelp: if you replaced it intentionally, pass the file path instead of the run"
        )
        raise RunError(
            f"{path}: the file is corrupt, or was modified after training"
            + help_text * (path.name == ONNX)
        )


def _compute_checksum(path: Path) -> int:
    """Compute a CRC-32 that ignores the line endings of specs and the manifest's formatting."""
    content = path.read_bytes()
    if path.name == MANIFEST:
        stored_record = json.loads(content)
        stored_record["checksums"].pop(MANIFEST, None)
        content = json.dumps(stored_record, sort_keys=True).encode()
    return zlib.crc32(content.replace(b"\r\n", b"\n") if path.suffix == ".gnn" else content)


def _list_files(directory: Path) -> dict[str, Path]:
    """Return all files under `directory`, keyed by path relative to its parent."""
    files = sorted(path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory.parent).as_posix(): path for path in files}


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


class RunWriter:
    """A run directory to which this process has exclusive write access."""

    def __init__(self, directory: Path, resume: bool, overwrite: bool) -> None:
        self.directory = directory
        self._resume, self._overwrite = resume, overwrite
        self._work_directory = directory / _UNFINISHED
        self._config_path = self._work_directory / "job.json"
        self._started = False
        self.checkpoint = self._work_directory / "checkpoint.safetensors"
        self.staging = self._work_directory / "run"
        self._manifest = self.staging / MANIFEST
        self._check_overwrite_allowed()

    def begin_run(self, config: RunConfig) -> Run | None:
        """Start or resume training. Returns the stored run if it is resumed after finishing."""
        is_finished = (self.directory / MANIFEST).exists()
        if self._resume and self._config_path.exists():
            self._check_same_config(
                parse_record(RunConfig, self._config_path.read_bytes(), self._config_path), config
            )
        elif self._resume and is_finished and not self._overwrite:
            run = read_run(self.directory, SPEC, WEIGHTS, ONNX)
            self._check_same_config(run.job, config)
            self._remove_work_directory()
            return run
        else:
            self.checkpoint.unlink(missing_ok=True)
            write_text(self._config_path, config.model_dump_json())
        self._started = True
        shutil.rmtree(self.staging, ignore_errors=True)
        return None

    def commit_run(self, run: Run) -> Run:
        """Write the manifest and move the staged files into the run directory."""
        staged_files = _list_files(self.staging / SPEC) | _list_files(self.staging / SPLIT_RECORDS)
        staged_files |= {name: self.staging / name for name in (WEIGHTS, ONNX)}
        run = self._record_checksums(
            self._record_checksums(run, staged_files), {MANIFEST: self._manifest}
        )
        self._started = False
        self._remove_old_run()
        staged_files |= {path.name: path for path in find_external_data_files(self.staging / ONNX)}
        staged_files |= {name: self.staging / name for name in (METRICS, REPORT, MANIFEST)}
        for name, path in staged_files.items():
            (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
            path.replace(self.directory / name)
        self._remove_work_directory()
        return run

    def _record_checksums(self, run: Run, files: dict[str, Path]) -> Run:
        added_checksums = {name: _compute_checksum(path) for name, path in files.items()}
        run = run.model_copy(update={"checksums": run.checksums | added_checksums})
        write_text(self._manifest, run.model_dump_json())
        return run

    def _remove_old_run(self) -> None:
        """Delete the manifest first, so files from two runs never appear to be a valid run."""
        manifest_paths: Iterable[str] = ()
        with suppress(RunError):
            manifest_paths = read_run(self.directory).checksums
        sources = [
            path
            for subdirectory in (SPEC, SPLIT_RECORDS)
            for name, path in _list_files(self.directory / subdirectory).items()
            if name in manifest_paths
        ]
        artifacts = [self.directory / name for name in (MANIFEST, REPORT, METRICS, ONNX, WEIGHTS)]
        for path in (*artifacts, *sources, *find_external_data_files(self.directory / ONNX)):
            path.unlink(missing_ok=True)

    def abort_run(self) -> None:
        """After a failure, delete the files that `--resume` does not require."""
        if self._started:
            shutil.rmtree(self.staging, ignore_errors=True)
            if not self.checkpoint.exists():
                self._remove_work_directory()

    def _remove_work_directory(self) -> None:
        # Delete the checkpoint before `job.json`, which identifies its configuration.
        self.checkpoint.unlink(missing_ok=True)
        shutil.rmtree(self._work_directory, ignore_errors=True)

    def _check_overwrite_allowed(self) -> None:
        conflicts = [
            self.directory / name for name in _RUN_ENTRIES if (self.directory / name).exists()
        ]
        # A `run.json` with no other run file may be a user file; a corrupt run still contains a
        # model file.
        names = {path.name for path in conflicts}
        is_finished = MANIFEST in names and not names.isdisjoint((WEIGHTS, ONNX))
        conflicts += (self.directory / SPLIT_RECORDS).glob("*.parquet")
        conflicts += self._work_directory.glob("[!.]*")
        if conflicts and not is_finished and not self._config_path.exists():
            raise RunError(
                f"{self.directory} is not a run, and training would replace {conflicts[0]}\n"
                "help: pass another directory to -o"
            )
        if self._resume or self._overwrite:
            return
        if is_finished:
            raise RunError(
                f"{self.directory} already contains a finished run\n"
                "help: pass another directory to -o, or --overwrite to replace it"
            )
        if self.checkpoint.exists():
            raise RunError(
                f"{self.directory} contains an interrupted run\n"
                "help: pass --resume to continue it, or --overwrite to restart"
            )

    def _check_same_config(self, stored_config: RunConfig, config: RunConfig) -> None:
        if changed_fields := stored_config.list_differences(config):
            raise RunError(
                f"cannot resume {self.directory}: it was started with a different "
                f"{' and '.join(changed_fields)}\n"
                "help: rerun the original command, or pass --overwrite without --resume to restart"
            )


@contextmanager
def lock_run_directory(directory: Path, *, resume: bool, overwrite: bool) -> Iterator[RunWriter]:
    """Lock `directory` with an OS file lock, so a killed process leaves no stale lock."""
    from filelock import FileLock, Timeout

    if directory.exists() and not directory.is_dir():
        raise RunError(f"{directory} is a file, but a run must be a directory")
    created_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / ".lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise RunError(f"{directory} is locked by another training job") from None
    writer = None
    try:
        yield (writer := RunWriter(directory, resume, overwrite))
    finally:
        if writer:
            writer.abort_run()
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()
        with suppress(OSError):
            for path in created_directories:
                path.rmdir()
