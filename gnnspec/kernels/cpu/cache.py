"""The disk cache of compiled loop nests and routines. An entry is a digest and object code."""

import hashlib
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding

from gnnspec.core.filesystem import get_cache_directory, write_atomically
from gnnspec.kernels.cpu.frame import ENTRY_POINT

_DIGEST_BYTES = 32
_compile_lock = threading.Lock()
_engines: list[Any] = []
"""Machine code is freed with its execution engine."""


def _describe_host() -> tuple[str, str]:
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


def _create_target_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    cpu, features = _describe_host()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(cpu, features, opt=2, codemodel="jitdefault", jit=True)


@cache
def _fingerprint_toolchain() -> bytes:
    """Every input to compilation except the kernel's source."""
    directory = Path(__file__).parent
    paths = [*sorted(directory.glob("*.py")), directory.parent / "dropout.py"]
    support = b"".join(path.read_bytes() for path in paths)
    host = llvmlite.__version__, binding.get_process_triple(), _describe_host()
    return hashlib.sha256(support + repr(host).encode()).digest()


_get_compiler_machine = cache(_create_target_machine)


@cache
def load_loop_nest(source: str) -> int:
    return _load_function(source, "compile_loop_nest")


@cache
def load_routine(name: str) -> int:
    """The address of a function of `driver`, `matmul` or `grouped_matmul`."""
    return _load_function(name, "compile_routine")


def _load_function(text: str, compiler_name: str) -> int:
    key = hashlib.sha256(_fingerprint_toolchain() + text.encode()).digest()
    path = get_cache_directory() / f"{key.hex()[:32]}.kernel"
    with _compile_lock:
        code = _read_cached_code(path, key)
        if code is None:
            from gnnspec.kernels.cpu import compilation

            code = getattr(compilation, compiler_name)(text, _get_compiler_machine())
            # If the cache is read-only or the disk is full, only this process uses the code.
            with suppress(OSError), write_atomically(path) as temporary_path:
                temporary_path.write_bytes(hashlib.sha256(key + code).digest() + code)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _create_target_machine())
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _engines.append(engine)
    return int(engine.get_function_address(ENTRY_POINT))


def _read_cached_code(path: Path, key: bytes) -> bytes | None:
    """The object code at `path`, or None if the entry is missing or corrupt."""
    with suppress(OSError):
        cached_bytes = path.read_bytes()
        digest, code = cached_bytes[:_DIGEST_BYTES], cached_bytes[_DIGEST_BYTES:]
        if digest == hashlib.sha256(key + code).digest():
            return code
    return None
