"""Names of the model inputs that training and prediction fill from another attribute."""

from gnnspec.runtime.interface import Input, Interface

KNOWN_SUFFIX = ".known"
"""Appended to a target's name for the input that holds its visible labels."""
INVERSE = "inverse"
"""The attribute of typed pairs that is true where the source is the endpoint being ranked."""


def get_source_tensor(input_name: str) -> str:
    """Map `SET.label.known` to `SET.label`, and `EDGES.pairs.relation` to `EDGES.relation`."""
    match input_name.split("."):
        case [owner, attribute, "known"] if attribute != "pairs":
            return f"{owner}.{attribute}"
        case [owner, "pairs", attribute] if attribute not in ("index", "count", INVERSE):
            return f"{owner}.{attribute}"
    return input_name


def list_known_inputs(interface: Interface) -> list[Input]:
    return [x for x in interface.inputs if x.name == get_source_tensor(x.name) + KNOWN_SUFFIX]


def find_relation_input(interface: Interface, edge_set: str) -> Input | None:
    """Return the relation of `pairs(edge_set, by = ...)`, or None if the pairs are untyped."""
    return next((x for x in interface.inputs if x.set == f"{edge_set}.pairs" and x.classes), None)
