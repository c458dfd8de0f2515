"""Reads the JSON metadata that an exported file stores under one ONNX metadata key.

It is parsed before ONNX Runtime loads the file, so a newer format is reported as a version mismatch
rather than as an invalid file.
"""

import base64
import glob
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gnnspec.errors import GnnspecError
from gnnspec.runtime.interface import Interface

KEY = "gnnspec"
FORMAT = 3
MAX_FILE_BYTES = 2**31 - 1
"""Protobuf's message size limit."""

ASSERTION_NODE_NAME = "gnnspec: {} "
"""Name template of a runtime assertion node. A numeric suffix follows it."""

# Field numbers of ONNX's ModelProto.
_VERSION, _PRODUCER, _GRAPH, _METADATA = 1, 2, 7, 14


class ModelFileError(GnnspecError):
    """The file is not a complete model that this gnnspec version can run."""


class ModelFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            is_within_limit = path.stat().st_size <= MAX_FILE_BYTES
            self.content = path.read_bytes() if is_within_limit else b""
        except OSError as error:
            hint = "\nhelp: pass the model.onnx file inside the run directory" * path.is_dir()
            raise ModelFileError(f"{path}: cannot be read: {error.strerror}{hint}") from None
        try:
            self.metadata: dict[str, Any] = json.loads(self._read_metadata())
            if (version := self.metadata["format"]) > FORMAT:
                raise ModelFileError(
                    f"{path}: this file has format {version}, and this gnnspec reads up to {FORMAT}"
                    "\nhelp: a newer gnnspec wrote it; upgrade"
                )
            self.interface = Interface.from_json(self.metadata["interface"])
            self.planner: dict[str, Any] | None = self.metadata["planner"]
            self.residual_patch = base64.b64decode(self.metadata.get("residual_patch") or "")
            self.target: str = self.metadata["target"]
            self.classes: dict[str, list[str]] = self.metadata["classes"]
            weights_record = self.metadata["weights"]
            self.weights = path.with_name(weights_record["file"]) if weights_record else None
            self._weights_size = weights_record["size"] if weights_record else 0
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ModelFileError(f"{path}: the model's metadata is corrupt") from None

    def _read_metadata(self) -> bytes:
        fields: dict[int, memoryview] = {}
        try:
            for field_number, value in _parse_fields(memoryview(self.content)):
                fields[field_number] = value
                entry = dict(_parse_fields(value)) if field_number == _METADATA else {}
                if bytes(entry.get(1, b"")) == KEY.encode():
                    return bytes(entry[2])
            is_complete = _GRAPH in fields
        except IndexError:
            is_complete = False
        if bytes(fields.get(_PRODUCER, b"")) == b"gnnspec" or (
            _VERSION in fields and not is_complete
        ):
            message = "this ONNX file is truncated or corrupt\nhelp: copy or export it again"
        elif is_complete:
            message = "this ONNX file was not written by gnnspec"
        else:
            message = (
                "this is not an ONNX file" if self.content else "this file is empty or not ONNX"
            )
        raise ModelFileError(f"{self.path}: {message}")

    def require_weights(self) -> None:
        if self.weights is None:
            return
        exists = self.weights.is_file()
        if not exists or self.weights.stat().st_size != self._weights_size:
            raise ModelFileError(
                f"{self.path}: its weights are in {self.weights}, which is"
                f" {'truncated or corrupt' if exists else 'missing'}"
                "\nhelp: copy the weights file together with the ONNX file"
            )


def find_external_data_files(model: Path) -> list[Path]:
    """Return the external data files that are named after `model`."""
    return sorted(model.parent.glob(f"{glob.escape(model.name)}.*.data"))


def _parse_fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield a protobuf message's (field number, bytes). Raises `IndexError` if truncated."""
    offset = 0
    while offset < len(message):
        tag, start = _parse_varint(message, offset)
        length, offset = _parse_varint(message, start)
        if tag & 7 == 2:
            start, offset = offset, offset + length
        if tag & 7 not in (0, 2) or tag < 8 or offset > len(message):
            raise IndexError
        yield tag >> 3, message[start:offset]


def _parse_varint(message: memoryview, offset: int) -> tuple[int, int]:
    value = 0
    for i in range(10):
        value |= (message[offset + i] & 127) << 7 * i
        if message[offset + i] < 128:
            return value, offset + i + 1
    raise IndexError


def extract_assertion_message(runtime_message: str) -> str | None:
    match = re.search(r"Name:'gnnspec: (.*?) #\d+'", runtime_message, re.DOTALL)
    return match[1] if match else None
