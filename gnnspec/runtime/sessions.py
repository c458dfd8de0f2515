"""Creates ONNX Runtime sessions on the requested execution providers, with no fallback."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnxruntime

from gnnspec.errors import GnnspecError
from gnnspec.runtime.devices import HOST, Device
from gnnspec.runtime.metadata import ModelFile, ModelFileError

Provider = str | tuple[str, Mapping[str, Any]]
"""A provider name, or a (name, options) pair."""

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_TENSOR_RT = "TensorrtExecutionProvider"


class ProviderError(GnnspecError):
    """A requested execution provider cannot run this model."""


def _disable_tf32(provider: Provider) -> Provider:
    """CUDA defaults to TF32 products, which are less accurate than the verified float32."""
    name, options = (provider, {}) if isinstance(provider, str) else provider
    return (name, {"use_tf32": 0, **options}) if name == CUDA else provider


def get_session_device(session: Any) -> Device:
    if CUDA not in session.get_providers():
        return HOST
    return Device("cuda", int(session.get_provider_options()[CUDA].get("device_id", 0)))


class SessionFactory:
    def __init__(
        self, file: ModelFile, providers: Sequence[Provider] | None, threads: int | None
    ) -> None:
        if threads is not None and threads < 1:
            raise GnnspecError(f"`threads` must be at least 1, not {threads}")
        self._file, self._threads = file, threads
        self._directory = str(file.path.absolute().parent)
        available_providers = onnxruntime.get_available_providers()
        self._providers = [providers] if isinstance(providers, str) else list(providers or ())
        self._required = [
            provider if isinstance(provider, str) else provider[0] for provider in self._providers
        ]
        for name in self._required:
            if name not in available_providers:
                raise ProviderError(
                    f"this ONNX Runtime has no `{name}`; it has {', '.join(available_providers)}"
                    + "\nhelp: install onnxruntime-gpu instead of onnxruntime" * (name == CUDA)
                )
            # The CPU target counts with integer scatters, which many CUDA provider versions compute
            # incorrectly.
            if name in (CUDA, _TENSOR_RT) and file.target != "gpu":
                raise ProviderError(
                    f"{file.path} was exported for CPUs; results may be incorrect on `{name}`"
                    "\nhelp: export it again with `gnnspec compile RUN -o FILE.onnx --target gpu`"
                )
        if not self._providers:
            self._providers = (
                [CUDA, CPU] if CUDA in available_providers and file.target == "gpu" else [CPU]
            )
        self._providers = list(map(_disable_tf32, self._providers))

    def create_session(self, model: bytes | str) -> Any:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = self._threads or 0
        weights_directory_key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(weights_directory_key, self._directory)
        try:
            session = onnxruntime.InferenceSession(model, options, providers=self._providers)
        except Exception as error:  # ONNX Runtime has no common exception base class.
            raise ModelFileError(
                f"{self._file.path}: ONNX Runtime {onnxruntime.__version__} cannot load it: {error}"
            ) from None
        # By default, ONNX Runtime falls back to the CPU if a provider fails to initialize or run.
        session.disable_fallback()
        if missing_providers := [
            name for name in self._required if name not in session.get_providers()
        ]:
            raise ProviderError(
                f"`{missing_providers[0]}` is installed, but failed to initialize"
                "\nhelp: check that its device, driver and libraries are available"
            )
        return session
