"""Settings of the `train` block: types, defaults, validation and error messages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import ConfigDict, Field, ValidationError

from gnnspec.core.schema import Record, Target
from gnnspec.errors import suggest_similar_name

# A field's description completes the error message "`name` must be ...".
Count = Annotated[int, Field(gt=0, le=10**9, description="an integer from 1 to 10^9")]
SampleCount = Annotated[int, Field(gt=0, le=10**4, description="an integer from 1 to 10,000")]
StepCount = Annotated[int, Field(gt=0, le=100, description="an integer from 1 to 100")]
Index = Annotated[int, Field(ge=0, le=10**9, description="an integer from 0 to 10^9")]
Positive = Annotated[float, Field(gt=0, description="a positive number")]
NonNegative = Annotated[float, Field(ge=0, description="a non-negative number")]
Fraction = Annotated[float, Field(ge=0, lt=1, description="a number in the range [0, 1)")]
Text = Annotated[str, Field(min_length=1, description="a name or a quoted string")]
OptionalCount = Annotated[Count | None, Field(description="a positive integer or `none`")]
OptionalIndex = Annotated[Index | None, Field(description="a non-negative integer")]
OptionalBool = Annotated[bool | None, Field(description="`true` or `false`")]
SplitBoundary = Annotated[
    NonNegative | Text,
    Field(description='a fraction below 1, or the start time of the split, such as "2024-10-01"'),
]


class _Options(Record):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class Adam(_Options):
    """`adam` adds `weight_decay` to the gradient (L2); `adamw` uses decoupled weight decay.

    `soap` is `adamw` in the eigenbasis of each weight matrix's gradient covariance.
    """

    kind: Literal["adam", "adamw", "soap"] = "adam"
    lr: Positive = 0.01
    weight_decay: NonNegative = 0.0
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    eps: Positive = 1e-8


class Sgd(_Options):
    kind: Literal["sgd"] = "sgd"
    lr: Positive = 0.01
    weight_decay: NonNegative = 0.0
    momentum: Fraction = 0.0


class WeightGroup(_Options):
    """Optimizer overrides for the weights whose names match the glob `pattern`."""

    kind: Literal["weights"] = "weights"
    pattern: Text
    weight_decay: Annotated[NonNegative | None, Field(description="a non-negative number")] = None
    lr: Annotated[NonNegative | None, Field(description="a non-negative number")] = None


class Cosine(_Options):
    kind: Literal["cosine"] = "cosine"
    warmup: Index = 0


class Step(_Options):
    kind: Literal["step"] = "step"
    every: Count
    factor: Fraction = 0.5


class Plateau(_Options):
    kind: Literal["plateau"] = "plateau"
    patience: Count = 10
    factor: Fraction = 0.5


class PredefinedSplit(_Options):
    kind: Literal["given"] = "given"
    column: Text = "split"


class RandomSplit(_Options):
    """The remaining rows form the training split. `seed` defaults to the run's seed."""

    kind: Literal["random", "scaffold"] = "random"
    val: Fraction = 0.1
    test: Fraction = 0.1
    seed: OptionalIndex = None
    stratify: Annotated[bool, Field(description="`true` or `false`")] = True


class FoldSplit(_Options):
    """`fold` (default: derived from the run's seed) is the test fold; the next is validation."""

    kind: Literal["kfold"] = "kfold"
    folds: Annotated[int, Field(ge=3, le=1000, description="an integer from 3 to 1000")] = 10
    fold: OptionalIndex = None
    seed: Index = 0


class TimeSplit(_Options):
    kind: Literal["time"] = "time"
    val: SplitBoundary = 0.1
    test: SplitBoundary = 0.2
    column: Text = "time"


_Fanout = Annotated[int, Field(gt=0, le=10**9)]
Fanouts = Annotated[
    tuple[_Fanout | Literal["all"], ...],
    Field(description="a list with one positive integer or `all` per hop"),
]


class Neighbors(_Options):
    """GraphSAGE neighbor sampling. `causal` is equivalent to the setting of that name.

    `recent` selects each node's latest edges instead of random ones, also in evaluation.
    """

    kind: Literal["neighbors"] = "neighbors"
    sizes: Fanouts
    batch: Count = 1024
    causal: OptionalBool = None
    recent: Annotated[bool, Field(description="`true` or `false`")] = False


class Importance(_Options):
    """PinSage sampling by random-walk visit count. `stop` is the per-step stop probability."""

    kind: Literal["importance"] = "importance"
    sizes: Fanouts
    batch: Count = 1024
    walks: SampleCount = 50
    steps: StepCount = 2
    stop: Fraction = 0.5


class Layerwise(_Options):
    """LADIES sampling: each hop samples about `sizes[hop]` new nodes per batch."""

    kind: Literal["layerwise"] = "layerwise"
    sizes: Fanouts
    batch: Count = 1024


class Subgraphs(_Options):
    """GraphSAINT sampling: random walks from `batch` roots. Each node is a root `rounds` times."""

    kind: Literal["subgraphs"] = "subgraphs"
    batch: Count = 2000
    steps: StepCount = 2
    rounds: SampleCount = 25


_WalkBias = Annotated[float, Field(ge=1e-6, le=1e6, description="a number from 1e-6 to 1e6")]


class Walks(_Options):
    """DeepWalk and node2vec: positive pairs co-occur within `window` steps of a random walk."""

    kind: Literal["walks"] = "walks"
    length: Annotated[int, Field(gt=0, le=1000, description="an integer from 1 to 1000")] = 40
    per_node: Count = 1
    window: StepCount = 5
    p: _WalkBias = 1.0
    q: _WalkBias = 1.0
    weight: Annotated[
        Text | bool | None, Field(description="an edge attribute, `true` or `false`")
    ] = None
    batch: OptionalCount = None

    def get_weight_name(self, edge_set_name: str) -> str | None:
        """Return the name of the edge weight tensor. `true` selects the attribute `weight`."""
        name = "weight" if self.weight is True else self.weight or None
        return f"{edge_set_name}.{name}" if name and "." not in name else name


Sampler = Neighbors | Importance | Layerwise | Subgraphs
Split = PredefinedSplit | RandomSplit | FoldSplit | TimeSplit
Schedule = Cosine | Step | Plateau


class Settings(_Options):
    optimizer: Adam | Sgd = Field(default_factory=Adam)
    groups: tuple[WeightGroup, ...] = ()
    lr_schedule: Schedule | None = None
    epochs: Count = 200
    patience: OptionalCount = None
    validate_every: Count = 1
    select: Annotated[Text | None, Field(description="a metric name, `loss` or `last`")] = None
    clip: Annotated[Positive | None, Field(description="a positive number, or `none`")] = None
    precision: Annotated[
        Literal["float32", "tf32", "bfloat16", "float16"],
        Field(description="`float32`, `tf32`, `bfloat16` or `float16`"),
    ] = "float32"
    loss: Annotated[
        Literal["mse", "mae", "huber", "l2mae"],
        Field(description="`mse`, `mae`, `huber` or `l2mae`"),
    ] = "mse"
    class_weights: Annotated[
        Literal["balanced"] | tuple[NonNegative, ...] | None,
        Field(description="`balanced`, or a list with one weight per class"),
    ] = None
    target_weights: Annotated[
        tuple[NonNegative, ...] | None,
        Field(description="a list with one weight per `predict` statement"),
    ] = None
    split: Split | None = None
    causal: OptionalBool = None
    sampler: Sampler | Walks | None = None
    batch: OptionalCount = None
    window: Count = 12
    negatives: SampleCount = 1
    hide: Fraction = 0.3
    top_k: Count = 20
    loss_terms: dict[str, float] = Field(default_factory=dict, exclude=True)
    """The coefficient of each output in the `minimize` statements."""
    known_labels: dict[str, float] = Field(default_factory=dict, exclude=True)
    """The `hide` fraction of each target that the model reads through `known`."""


SETTING_NAMES: tuple[str, ...] = tuple(
    name for name, definition in Settings.model_fields.items() if not definition.exclude
)
"""The settings that a spec assigns. The checker derives the other fields from statements."""

# Maps each setting that uses call syntax to the record types that it accepts.
_CALL_RECORD_TYPES: dict[str, tuple[type[_Options], ...]] = {
    "optimizer": (Adam, Sgd),
    "groups": (WeightGroup,),
    "lr_schedule": get_args(Schedule),
    "split": get_args(Split),
    "sampler": (*get_args(Sampler), Walks),
}


@dataclass(frozen=True)
class Call:
    name: str
    positional: tuple[object, ...] = ()
    named: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class SettingDiagnostic:
    setting: str
    message: str
    help: str | None = None
    argument: str | int | None = None
    """The name or position of the invalid call argument."""


class SettingsError(Exception):
    def __init__(self, diagnostics: list[SettingDiagnostic]) -> None:
        self.diagnostics = diagnostics
        super().__init__(diagnostics)


def is_causal(sampler: object) -> bool:
    return isinstance(sampler, Neighbors) and sampler.causal is True


def get_recent_sampler(settings: Settings) -> Neighbors | None:
    sampler = settings.sampler
    return sampler if isinstance(sampler, Neighbors) and sampler.recent else None


def get_causal_setting(settings: Settings) -> bool | None:
    """Return the explicit `causal` setting, or None if it depends on the labels' times."""
    sampler_causal = settings.sampler.causal if isinstance(settings.sampler, Neighbors) else None
    return settings.causal if sampler_causal is None else sampler_causal


def parse_settings(raw_settings: Mapping[str, object]) -> Settings:
    """Parse and validate settings. Raises `SettingsError` with one diagnostic per error."""
    diagnostics: list[SettingDiagnostic] = []
    values: dict[str, object] = {}
    for name, value in raw_settings.items():
        try:
            values[name] = _parse_setting(name, value)
        except SettingsError as error:
            diagnostics += error.diagnostics
    try:
        settings = _validate_record(Settings, values)
    except SettingsError as error:
        raise SettingsError(diagnostics + error.diagnostics) from None
    if diagnostics := diagnostics + _find_conflicts(settings):
        raise SettingsError(diagnostics)
    return settings


def find_unused_settings(settings: Settings, targets: Sequence[Target]) -> list[SettingDiagnostic]:
    """Return diagnostics for explicitly set settings that do not apply to `targets`."""
    kinds = {target.attribute.kind if target.attribute else "link" for target in targets}
    requirements = {
        "loss": (kinds & {"float", "int"}, "a `float` or `int` target"),
        "class_weights": (kinds & {"class", "bool"}, "a `class` or `bool` target"),
        "window": (any(target.horizon for target in targets), "a forecast target"),
        **dict.fromkeys(("negatives", "hide", "top_k"), ("link" in kinds, "link prediction")),
    }
    diagnostics = [
        SettingDiagnostic(name, f"`{name}` has no effect: it requires {requirement}", "remove it")
        for name, (is_applicable, requirement) in requirements.items()
        if name in settings.model_fields_set and not is_applicable
    ]
    if (weights := settings.target_weights) is not None and len(weights) != len(targets):
        message = (
            f"`target_weights` must have length {len(targets)}, one per `predict` statement"
            f", got {len(weights)}"
        )
        diagnostics.append(SettingDiagnostic("target_weights", message))
    return diagnostics


def _parse_setting(name: str, value: object) -> object:
    if name not in SETTING_NAMES:
        help = (
            suggest_similar_name(name, SETTING_NAMES)
            or f"valid settings: {_format_list(SETTING_NAMES)}"
        )
        if name in Adam.model_fields:
            help = f"pass it to the optimizer: `optimizer = adam({name} = {_format_value(value)})`"
        raise SettingsError([SettingDiagnostic(name, f"unknown setting `{name}`", help)])
    if name == "groups":
        groups = value if isinstance(value, list | tuple) else [value]
        return tuple(_parse_call(name, group) for group in groups)
    if name in _CALL_RECORD_TYPES and (value is not None or name == "optimizer"):
        return _parse_call(name, value)
    return tuple(value) if isinstance(value, list) else value


def _parse_call(setting: str, value: object) -> _Options:
    record_types = {
        kind: record_type
        for record_type in _CALL_RECORD_TYPES[setting]
        for kind in get_args(record_type.model_fields["kind"].annotation)
    }
    call = Call(value) if isinstance(value, str) else value
    if not isinstance(call, Call) or call.name not in record_types:
        choices = _format_list(tuple(f"{kind}(...)" for kind in record_types), "or")
        help = suggest_similar_name(call.name, record_types) if isinstance(call, Call) else None
        message = f"`{setting}` must be {choices}, not `{_format_value(value)}`"
        raise SettingsError([SettingDiagnostic(setting, message, help)])

    record_type = record_types[call.name]
    names = tuple(name for name in record_type.model_fields if name != "kind")
    arguments = dict(zip(names, call.positional, strict=False))
    usage = f"`{call.name}` accepts {_format_list(names)}"
    diagnostics = []
    if len(call.positional) > len(names):
        message = (
            f"too many arguments for `{call.name}`"
            f": expected at most {len(names)}, got {len(call.positional)}"
        )
        diagnostics.append(SettingDiagnostic(setting, message, usage, len(names)))
    for name in call.named:
        if name not in names:
            message = f"`{call.name}` has no argument `{name}`"
            diagnostics.append(
                SettingDiagnostic(
                    setting, message, suggest_similar_name(name, names) or usage, name
                )
            )
        elif name in arguments:
            diagnostics.append(
                SettingDiagnostic(setting, f"duplicate argument `{name}`", usage, name)
            )
    if diagnostics:
        raise SettingsError(diagnostics)
    all_arguments = {"kind": call.name, **arguments, **call.named}
    immutable_arguments = {
        name: tuple(x) if isinstance(x, list) else x for name, x in all_arguments.items()
    }
    return _validate_record(record_type, immutable_arguments, setting, call)


_R = TypeVar("_R", bound=_Options)


def _validate_record[R: _Options](
    record_type: type[R], values: dict[str, Any], setting: str = "", call: Call | None = None
) -> R:
    try:
        return record_type(**values)
    except ValidationError as error:
        invalid_fields = dict.fromkeys(str(detail["loc"][0]) for detail in error.errors())
    diagnostics = []
    for name in invalid_fields:
        expected = record_type.model_fields[name].description
        argument: str | int | None = None
        if call and name not in values:
            message = f"`{call.name}` requires argument `{name}`: {expected}"
        else:
            message = f"`{name}` must be {expected}, not `{_format_value(values[name])}`"
            if call:
                argument = name if name in call.named else list(values).index(name) - 1
        diagnostics.append(SettingDiagnostic(setting or name, message, None, argument))
    raise SettingsError(diagnostics)


def _find_conflicts(settings: Settings) -> list[SettingDiagnostic]:
    diagnostics = []
    match settings.split:
        case FoldSplit(folds=folds, fold=int(fold)) if fold >= folds:
            message = f"`fold` must be from 0 to {folds - 1} with {folds} folds, not {fold}"
            diagnostics.append(SettingDiagnostic("split", message))
        case RandomSplit(val=val, test=test) | TimeSplit(val=float(val), test=float(test)) if (
            max(val, test) < 1 <= val + test
        ):
            diagnostics.append(SettingDiagnostic("split", "`val` + `test` must be less than 1"))
    if settings.sampler and settings.batch:
        help = f"pass it to the sampler: `{settings.sampler.kind}(..., batch = {settings.batch})`"
        diagnostics.append(
            SettingDiagnostic("batch", "`batch` has no effect with a `sampler`", help)
        )
    if settings.causal not in (None, get_causal_setting(settings)):
        message = "`causal` conflicts with the sampler's `causal` argument"
        diagnostics.append(SettingDiagnostic("causal", message, "remove one of the two"))
    if is_causal(settings.sampler) and "hide" in settings.model_fields_set:
        message = "`hide` has no effect: `causal` already restricts each link to earlier edges"
        diagnostics.append(SettingDiagnostic("hide", message, "remove it"))
    metric_users = {
        "patience": settings.patience is not None,
        "lr_schedule": isinstance(settings.lr_schedule, Plateau),
    }
    for name in (
        name
        for name, uses_metric in metric_users.items()
        if uses_metric and settings.select == "last"
    ):
        message = f"`{name}` requires a validation metric, but `select = last` tracks none"
        diagnostics.append(SettingDiagnostic(name, message, "remove one of the two settings"))
    return diagnostics


def _format_list(names: tuple[str, ...], conjunction: str = "and") -> str:
    *leading_names, last = (f"`{name}`" for name in names)
    return f"{', '.join(leading_names)} {conjunction} {last}" if leading_names else last


def _format_value(value: object) -> str:
    """Format `value` in spec syntax."""
    match value:
        case Call(name):
            return f"{name}(...)"
        case list() | tuple():
            return f"[{', '.join(map(_format_value, value))}]"
        case None | bool():
            return str(value).lower()
    return str(value)
