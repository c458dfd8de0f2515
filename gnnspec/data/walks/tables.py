"""Detects specs that the fused skip-gram kernel can train instead of the module."""

from gnnspec.compiler.ir.node import Node
from gnnspec.compiler.ir.program import Program
from gnnspec.core.settings import Sgd, Walks


def match_skip_gram_tables(program: Program) -> tuple[str, str] | None:
    """Return the source and destination table names if the score is their dot product."""
    if len(program.targets) > 1 or program.requirements:
        return None
    score = program.outputs[program.targets[0].output]
    if (score.op, score.attrs) != ("reduce_axis", ("sum", -1)) or score.args[0].op != "mul":
        return None
    factors = score.args[0].args
    tables = dict(filter(None, (_match_embedding_lookup(factor, program) for factor in factors)))
    if tables.keys() != {"src", "dst"} or factors[0].shape != factors[1].shape:
        return None
    return tables["src"], tables["dst"]


def allows_per_pair_sgd(program: Program) -> bool:
    """Whether the settings are compatible with one plain SGD step per pair."""
    settings, optimizer = program.settings, program.settings.optimizer
    assert isinstance(settings.sampler, Walks)
    is_plain_sgd = isinstance(optimizer, Sgd) and not (optimizer.momentum or optimizer.weight_decay)
    is_explicit = "optimizer" in settings.model_fields_set
    return (is_plain_sgd or not is_explicit) and not (
        settings.groups or settings.clip or settings.sampler.batch
    )


def _match_embedding_lookup(factor: Node, program: Program) -> tuple[str, str] | None:
    """Match `embed(node.id, n)[endpoint]` and return the endpoint and the table name."""
    if factor.op != "gather" or factor.args[0].op != "embed":
        return None
    (table, key), endpoint = factor.args[0].args, factor.args[1]
    if table.op != "weight" or key.op != "input" or not key.attrs.name.endswith(".id"):
        return None
    return endpoint.op, program.weights[table.attrs.number].name
