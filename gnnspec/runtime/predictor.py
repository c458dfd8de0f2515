"""Runs an exported model on NumPy or device arrays, with input validation."""

import base64
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gnnspec.errors import InputError
from gnnspec.runtime import checks
from gnnspec.runtime.batching import Batcher
from gnnspec.runtime.devices import (
    HOST,
    DeviceArray,
    copy_to_device,
    import_array,
    run_with_io_binding,
)
from gnnspec.runtime.feeds import Arrays, Feed, require_mapping, validate_feed
from gnnspec.runtime.interface import PARTS_SUFFIX, RESIDUAL_SUFFIX, Input
from gnnspec.runtime.metadata import ModelFile, ModelFileError, extract_assertion_message
from gnnspec.runtime.sessions import Provider, SessionFactory, get_session_device

PREPARED = "gnnspec.prepared"


@dataclass(frozen=True)
class _PreparedFeed:
    owner: "Predictor"
    checked: Arrays
    """Read-only copies, so that mutation cannot invalidate `plan`."""
    counts: dict[str, int]
    plan: Arrays
    resident: dict[int, DeviceArray]
    """The device copy of each array in `checked` and `plan`, keyed by the array's `id`."""


class Predictor:
    """A thread-safe wrapper around one exported model.

    `providers` are ONNX Runtime execution providers, each of which must initialize. By default, a
    file exported for GPUs uses CUDA if available. `threads` is the intra-op thread count of one
    call, and defaults to all cores.
    """

    def __init__(
        self,
        path: Path | str,
        providers: Sequence[Provider] | None = None,
        threads: int | None = None,
    ) -> None:
        self.path = Path(path)
        self._file = file = ModelFile(self.path)
        self.metadata, self.interface = file.metadata, file.interface
        self.classes = file.classes
        """The class names, indexed by code, of each class input and classification output."""
        file.require_weights()
        self._sessions = SessionFactory(file, providers, threads)
        # One session serves raw and prepared calls, since the inputs of a plan are optional.
        plan_patch = base64.b64decode(file.planner["patch"]) if file.planner else b""
        self._session = self._sessions.create_session(
            str(self.path)
            if file.weights and not file.residual_patch
            else file.content + file.residual_patch + plan_patch
        )
        self.providers: list[str] = self._session.get_providers()
        self._device = get_session_device(self._session)
        self._outputs = [output.name for output in self.interface.outputs]
        self._float64_outputs = [n for n in self._outputs if n + PARTS_SUFFIX in self._outputs]
        self._structure = [i for i in self.interface.inputs if i.role in ("index", "batch")]
        self._planning_sessions: tuple[Any, ...] | None = None
        self._lock = threading.Lock()

    def __call__(self, feed: Feed, keep_on_device: bool = False) -> dict[str, Any]:
        """Return NumPy arrays, or `OrtValue`s on the model's device if `keep_on_device`."""
        arrays, _, plan = self._validate_feed(feed, is_preparing=False)
        session = self._session
        if plan and self._planning_sessions:
            session, arrays = self._planning_sessions[1], arrays | plan
        has_device_inputs = DeviceArray in map(type, arrays.values())
        if self._device == HOST and not (keep_on_device or has_device_inputs):
            results = _translate_errors(session.run, self._outputs, arrays)
        else:
            prepared_feed = self._get_prepared_feed(feed)
            resident_arrays = prepared_feed.resident if prepared_feed else {}
            inputs = {name: resident_arrays.get(id(array), array) for name, array in arrays.items()}
            device = self._device if keep_on_device else HOST
            results = _translate_errors(run_with_io_binding, session, self._outputs, inputs, device)
            if not keep_on_device:
                results = [value.numpy() for value in results]
        outputs = dict(zip(self._outputs, results, strict=False))
        for name in () if keep_on_device else self._float64_outputs:
            outputs[name] = outputs[name + PARTS_SUFFIX].sum(1, np.float64, keepdims=True)
        return outputs

    def batch(self, graphs: Iterable[Feed]) -> list[Arrays]:
        """Return each graph's outputs. Feeds use local node indices and may omit `batch`."""
        if isinstance(graphs, dict):
            raise InputError(
                "`batch` takes a list of feeds in `graphs`, one for each graph, "
                f"got a {type(graphs).__name__}"
            )
        return Batcher(self.interface, self)(list(graphs))

    def prepare(self, feed: Feed) -> dict[str, Any]:
        """Validate and plan the structure once. Override features in the result with `|`."""
        arrays, counts, plan = self._validate_feed(feed, is_preparing=True)
        checked_arrays = {name: array.copy() for name, array in arrays.items()}
        for array in checked_arrays.values():
            array.flags.writeable = False
        plan = plan or self._compute_plan(checked_arrays, counts)
        # Scalars are sizes and flags, which ONNX Runtime reads on the host.
        resident_arrays = {
            id(array): copy_to_device(array, self._device)
            for array in (*checked_arrays.values(), *plan.values())
            if array.ndim and array.size
        }
        return {
            **feed,
            **checked_arrays,
            PREPARED: _PreparedFeed(self, checked_arrays, counts, plan, resident_arrays),
        }

    def _get_prepared_feed(self, feed: Feed) -> _PreparedFeed | None:
        prepared_feed = feed.get(PREPARED)
        return (
            prepared_feed
            if isinstance(prepared_feed, _PreparedFeed) and prepared_feed.owner is self
            else None
        )

    def _import_inputs(self, feed: Feed, prepared_feed: _PreparedFeed | None) -> Feed:
        """Wrap device arrays, and remove the prepared residuals of overridden attributes."""
        changes: dict[str, Any] = {}
        for input_spec in self.interface.inputs:
            name, value = input_spec.name, feed.get(input_spec.name)
            if type(value) is not np.ndarray:
                if value is not None:
                    changes[name] = import_array(name, value, self._device)
            elif prepared_feed and name.endswith(RESIDUAL_SUFFIX):
                base = name.removesuffix(RESIDUAL_SUFFIX)
                is_overridden = feed.get(base) is not prepared_feed.checked.get(base)
                if is_overridden and value is prepared_feed.checked.get(name):
                    changes[name] = None
        return {**feed, **changes} if changes else feed

    def _compute_plan(self, checked_arrays: Arrays, counts: dict[str, int]) -> Arrays:
        if (planner := self._file.planner) is None:
            return {}
        with self._lock:
            if self._planning_sessions is None:
                self._planning_sessions = self._open_planning_sessions(planner)
        if not self._planning_sessions:
            return {}
        planner_feed = {
            name: checked_arrays[key]
            if key in checked_arrays
            else np.array([counts[key]], np.int64)
            for key, name in planner["reads"].items()
        }
        plan_arrays = _translate_errors(self._planning_sessions[0].run, None, planner_feed)
        return dict(zip(planner["feeds"], [np.array(True), *plan_arrays], strict=True))

    def _open_planning_sessions(self, planner: dict[str, Any]) -> tuple[Any, ...]:
        """Open the planner and the model that takes its plan. Protobuf merges appended bytes."""
        model, patch = (base64.b64decode(planner[key]) for key in ("model", "patch"))
        if not self._file.weights or self._file.residual_patch:
            return self._sessions.create_session(model), self._session
        try:
            return self._sessions.create_session(model), self._sessions.create_session(
                self._file.content + patch
            )
        except ModelFileError:
            # Old runtimes resolve external weights only from a path; plan on each call instead.
            return ()

    def _validate_feed(
        self, feed: Feed, is_preparing: bool
    ) -> tuple[Arrays, dict[str, int], Arrays]:
        require_mapping(feed)
        prepared_feed = self._get_prepared_feed(feed)
        feed = self._import_inputs(feed, prepared_feed)
        if prepared_feed is None:
            arrays, counts = validate_feed(self.interface.inputs, feed, {}, is_preparing)
            checks.check_structure(self._structure, arrays, counts)
            return arrays, counts, {}

        validated_arrays = prepared_feed.checked
        arrays, counts = validate_feed(self.interface.inputs, feed, validated_arrays, is_preparing)
        changed_names = {
            i.name for i in self._structure if arrays[i.name] is not validated_arrays[i.name]
        }
        if counts != prepared_feed.counts:
            changed_names.update(
                name for name in counts if counts[name] != prepared_feed.counts[name]
            )
        if not changed_names:
            return arrays, counts, prepared_feed.plan
        stale_inputs = [
            input_spec
            for input_spec in self._structure
            if changed_names & _get_validation_dependencies(input_spec)
        ]
        checks.check_structure(stale_inputs, arrays, counts)
        is_plan_valid = self._file.planner and changed_names.isdisjoint(self._file.planner["reads"])
        return arrays, counts, prepared_feed.plan if is_plan_valid else {}


def _get_validation_dependencies(input_spec: Input) -> set[str]:
    """Return the inputs and sets that the validity of an index or batch input depends on."""
    return {
        input_spec.name,
        "global",
        *input_spec.ends,
        *(f"{endpoint}.batch" for endpoint in input_spec.ends),
    }


def _translate_errors(run: Callable[..., list[Any]], *arguments: Any) -> list[Any]:
    """Call `run`, and report a failed `require` as an `InputError`."""
    try:
        results = run(*arguments)
    except Exception as error:
        if message := extract_assertion_message(str(error)):
            raise InputError(message) from None
        raise
    return results
