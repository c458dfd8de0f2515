"""Generates the model for a database: an aggregation tree from events to the labelled rows."""

from collections.abc import Sequence

from gnnspec.tools.scaffold.columns import InferredAttribute
from gnnspec.tools.scaffold.database_keys import DatabaseTable, ForeignKey
from gnnspec.tools.scaffold.inferred_schema import make_identifier

DATABASE_LAYERS = {
    "Log": """layer Log(x) {
  return sign(x) * log(1 + abs(x)) / 2
}""",
    "Scale": """# Clamped, since later values may drift far outside the training range.
layer Scale(x) {
  return clamp(standardize(x), -3, 3)
}""",
    "Lookup": """# The features of the row that each foreign key references, or zeros.
layer Lookup(x, key) {
  return pool(x[key.dst], sum, to = src)
}""",
    "Summary": """# The number of rows that reference each row, and the mean of their features.
layer Summary(x, key, size) {
  h = concat(x, relu(linear(x, size)))
  return concat(Log(degree(key)), pool(h[key.src], mean, to = dst))
}""",
    "History": """# Counts each row's recent events and bursts, and averages the latest 1 to 32.
layer History(x, key, size) {
  days = age(source(key))
  x = concat(x, Log(days) - 2)
  h = concat(x, relu(linear(x, size)))
  weights = concat([exp(-days / scale) for scale in [7, 30, 90, 365]])[key.src]
  weights = concat(weights, concat([weights * (1 - exp(-gap(key) / scale)) for scale in [1, 14]]))
  summary = concat(Log(degree(key)), Log(pool(weights, sum, to = dst)))
  for n in [1, 3, 10, 32] {
    is_recent = float(recency(key) < n)
    total = pool(h[key.src] * is_recent, sum, to = dst)
    summary = concat(summary, total / maximum(pool(is_recent, sum, to = dst), 1))
  }
  return summary
}""",
    "Trend": """# A score for each row, from the number and the ages of its latest events.
layer Trend(key, size) {
  days = age(source(key))
  x = concat(Log(days) - 2, concat([exp(-days / scale) for scale in [7, 30]]))
  return mlp(concat(Log(degree(key)), pool(x[key.src], mean, to = dst)), [size, 1])
}""",
}
_HISTORY_FANOUT, _DETAIL_FANOUT = 32, 8
_EVENT_DEPTH = 2


class DatabaseModel:
    """Follows foreign keys from the labelled table up to its entities, and down to their events."""

    def __init__(self, root: DatabaseTable, is_task: bool, used_names: set[str]) -> None:
        self._root, self._is_task, self._used_names = root, is_task, used_names
        self.body: list[str] = []
        self.fanouts: dict[int, int] = {}
        """The sample size of each hop that has a one-to-many edge set."""
        self._features: dict[DatabaseTable, list[str]] = {}

    def emit_representation(self) -> str | None:
        """Return the name of the labelled rows' features, or None if there are none."""
        root = self._root
        terms = self._emit_features(root)
        for key in root.parents:
            terms += self._emit_lookup(key, self._emit_entity(key.parent, 1))
        terms += self._emit_children(root, 0, _EVENT_DEPTH)
        return self._emit_assignment(root, "h", terms) if terms else None

    def emit_link_score(self, name: str, item_key: ForeignKey, path: Sequence[ForeignKey]) -> str:
        """Emit each item's score against the items in the entity's events, joined by `path`."""
        items, events, [subject] = item_key.parent, item_key.child, self._root.parents

        def emit_state(table: DatabaseTable, term: str) -> str:
            features = (f"0.1 * linear({x}, 2 * size)" for x in self._emit_features(table))
            return self._emit_assignment(table, "h", [" + ".join([term, *features])])

        item_state = emit_state(items, f"embed({items.name}.id, 2 * size, init = glorot)")
        weight = f"softplus(mlp(Log(age({events.name})) - 2, [size, 1]))"
        x = self._emit_assignment(
            events, "h", [f"Lookup({item_state}, {item_key.name}) * {weight}"]
        )
        for key in path:
            x = self._emit_assignment(
                key.parent, "items", [f"pool({x}[{key.name}.src], sum, to = dst)"]
            )
        entity_state = emit_state(subject.parent, f"4 * {x} / sqrt(dot({x}, {x}) + 0.01)")
        query = self._emit_assignment(self._root, "h", [f"Lookup({entity_state}, {subject.name})"])
        self.fanouts = dict.fromkeys(range(len(path) + 1), _HISTORY_FANOUT)
        return (
            f"dot({query}[pairs({name}).src], {item_state}[pairs({name}).dst])"
            f" + Trend({item_key.name}, size)[pairs({name}).dst]"
            f" + linear(Log(repeats({name})), 1, init = 1) + mlp(Log(repeats({name})), [size, 1])"
        )

    def _emit_entity(self, table: DatabaseTable, level: int) -> list[str]:
        histories = self._emit_children(table, level, _EVENT_DEPTH)
        terms = [*self._emit_features(table), *histories]
        for key in table.parents:
            # An entity that is itself an event, such as an order, also reads its parents' events.
            if not histories and level == 1:
                terms += self._emit_lookup(key, self._emit_entity(key.parent, level + 1))
            else:
                terms += self._emit_lookup(key, self._emit_features(key.parent))
        return terms

    def _emit_children(self, table: DatabaseTable, level: int, depth: int) -> list[str]:
        terms = []
        for key in table.children if depth else ():
            child, is_direct = key.child, depth == _EVENT_DEPTH
            if (child is self._root and self._is_task) or (
                is_direct and self._may_leak_events(key)
            ):
                continue
            if not is_direct and (
                child is table or child is self._root or self._may_leak_events(key)
            ):
                continue
            features = [
                *self._emit_features(child),
                *self._emit_children(child, level + 1, depth - 1),
            ]
            for other in (other for other in child.parents if other is not key):
                # At this hop distance from the label, text features cause overfitting to individual
                # entities.
                if is_direct or all(x.type != "text" for x in other.parent.inputs):
                    features += self._emit_lookup(other, self._emit_features(other.parent))
            fanout = _HISTORY_FANOUT if is_direct else _DETAIL_FANOUT
            self.fanouts[level] = max(self.fanouts.get(level, 0), fanout)
            if is_direct and self._root.time and child.time and child.time is not key:
                x = self._emit_assignment(child, "h", features or [f"on(0, {child.name})"])
                terms.append(f"History({x}, {key.name}, size)")
            elif features:
                terms.append(
                    f"Summary({self._emit_assignment(child, 'h', features)}, {key.name}, size)"
                )
            else:
                terms.append(f"Log(degree({key.name}))")
        return terms

    def _may_leak_events(self, key: ForeignKey) -> bool:
        """Whether the child may hold undated events, as opposed to one event's detail rows."""
        child, parent = key.child, key.parent
        is_entity = any(other.child is self._root for other in parent.children)
        is_undated = not child.time or (child.time is key and is_entity)
        is_junction = len(child.parents) > 1 and all(
            attribute.columns[0] in child.key_columns for attribute in child.inputs
        )
        is_extension = child.table.count <= parent.table.count and child.key in (None, key.column)
        if not self._root.time or not is_undated or is_junction or is_extension:
            return False
        note = f"not read from `{parent.name}`: its rows have no time column"
        child.notes += [note] * (note not in child.notes)
        return True

    def _emit_features(self, table: DatabaseTable) -> list[str]:
        if table not in self._features:
            scaler = "Scale" if self._root.time else "standardize"
            terms = [term for x in table.inputs for term in _emit_encoders(table.name, x, scaler)]
            if self._root.time and isinstance(table.time, str) and table is not self._root:
                is_entity = any(key.child is self._root for key in table.children)
                terms += [f"Log(age({table.name})) - 2"] * is_entity
            self._features[table] = [self._emit_assignment(table, "x", terms)] if terms else []
        return list(self._features[table])

    def _emit_lookup(self, key: ForeignKey, terms: Sequence[str]) -> list[str]:
        if not terms or not (key.parent_rows >= 0).any() or key.parent is key.child:
            return []
        return [f"Lookup({self._emit_assignment(key.parent, 'h', terms)}, {key.name})"]

    def _emit_assignment(self, table: DatabaseTable, suffix: str, terms: Sequence[str]) -> str:
        if len(terms) == 1 and terms[0] in self._used_names:
            return terms[0]
        name = make_identifier(f"{table.name.rstrip('_')}_{suffix}", self._used_names)
        self._used_names.add(name)
        value = terms[0] if len(terms) == 1 else f"concat({', '.join(terms)})"
        self.body.append(f"{name} = {value}")
        return name


def _emit_encoders(set_name: str, attribute: InferredAttribute, scaler: str) -> list[str]:
    value = f"{set_name}.{attribute.name}"
    if attribute.is_class:
        return [f"embed({value}, 4, init = zeros)"]
    if attribute.type == "text":
        return [f"linear({value}, 4, init = zeros)"]
    return [f"{scaler}({value})", *[f"Log({value})"] * (attribute.feature_kind == "counts")]
