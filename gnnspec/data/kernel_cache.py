"""A disk cache for Numba kernels that uses no pickle and tolerates a read-only directory."""

import hashlib
import json
import sys
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import caching, compiler, environment, funcdesc, types

from gnnspec.core.filesystem import get_cache_directory, write_atomically

_DIGEST_BYTES = 32
_TYPE_FIELDS = ("restype", "argtypes", "typemap", "calltypes", "global_dict")
"""The fields of a function descriptor that are not plain data."""


class KernelCache(caching.NullCache):  # type: ignore[misc]
    """Implements the cache interface of a Numba dispatcher."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def load_overload(self, argument_types: tuple[Any, ...], context: Any) -> Any:
        """Return the compiled function, or None if its entry is missing or corrupt."""
        context.refresh()
        with suppress(OSError):
            key = self._compute_key(argument_types, context.codegen())
            stored = _get_entry_path(key).read_bytes()
            digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
            if digest == hashlib.sha256(key + content).digest():
                return _deserialize_result(json.loads(content), argument_types, context)
        return None

    def save_overload(self, argument_types: tuple[Any, ...], result: Any) -> None:
        # Without a writable directory, the compiled code is used only by this process.
        with suppress(OSError):
            key = self._compute_key(argument_types, result.codegen)
            content = json.dumps(_serialize_result(result)).encode()
            with write_atomically(_get_entry_path(key)) as path:
                path.write_bytes(hashlib.sha256(key + content).digest() + content)

    def _compute_key(self, argument_types: tuple[Any, ...], codegen: Any) -> bytes:
        function, directory = self._function, Path(__file__).parent
        # A kernel inlines helpers from its own module and from `rng`.
        files = Path(function.__code__.co_filename), directory / "rng.py", Path(__file__)
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        versions = sys.version, numba.__version__, np.__version__, codegen.magic_tuple()
        description = repr((function.__qualname__, argument_types, closure, versions)).encode()
        return hashlib.sha256(b"".join([*map(Path.read_bytes, files), description])).digest()


def _get_entry_path(key: bytes) -> Path:
    return get_cache_directory() / f"{key.hex()[:32]}.sampler"


def _serialize_result(result: Any) -> dict[str, Any]:
    library_name, _, binaries = result.library.serialize_using_object_code()
    fields = (name for name in funcdesc.FunctionDescriptor.__slots__ if name not in _TYPE_FIELDS)
    # The only Python constants of a kernel are the dtypes of the arrays that it returns.
    environments = [
        (
            x.globals["__name__"],
            [None if dtype is None else dtype.str for dtype in x.consts],
            x.env_name,
        )
        for x in (result.environment, *result._find_referenced_environments())
    ]
    return {
        "library": library_name,
        "binaries": [b64encode(binary).decode() for binary in binaries],
        "descriptor": {name: getattr(result.fndesc, name) for name in fields},
        "return_type": _serialize_type(result.signature.return_type),
        "environments": environments,
    }


def _deserialize_result(entry: Any, argument_types: tuple[Any, ...], context: Any) -> Any:
    return_type = _deserialize_type(entry["return_type"])
    descriptor = object.__new__(funcdesc.PythonFunctionDescriptor)
    fields = dict.fromkeys(_TYPE_FIELDS) | {"restype": return_type, "argtypes": argument_types}
    for name, value in (fields | entry["descriptor"]).items():
        setattr(descriptor, name, tuple(value) if isinstance(value, list) else value)
    function_environment, *others = (
        environment._rebuild_env(module, [dtype and np.dtype(dtype) for dtype in constants], name)
        for module, constants, name in entry["environments"]
    )
    return compiler.CompileResult._rebuild(
        context,
        (entry["library"], "object", tuple(map(b64decode, entry["binaries"]))),
        descriptor,
        function_environment,
        return_type(*argument_types),
        objectmode=False,
        lifted=(),
        typeann="",
        reload_init=(),
        referenced_envs=others,
    )


def _serialize_type(value_type: Any) -> Any:
    if isinstance(value_type, types.BaseTuple):
        return [_serialize_type(item) for item in value_type]
    if isinstance(value_type, types.Array):
        return {
            "dtype": str(value_type.dtype),
            "ndim": value_type.ndim,
            "layout": value_type.layout,
        }
    return str(types.unliteral(value_type))


def _deserialize_type(serialized: Any) -> Any:
    if isinstance(serialized, list):
        return types.BaseTuple.from_types([_deserialize_type(item) for item in serialized])
    if isinstance(serialized, dict):
        return types.Array(**serialized | {"dtype": _deserialize_type(serialized["dtype"])})
    return types.none if serialized == "none" else numba.from_dtype(np.dtype(serialized))
