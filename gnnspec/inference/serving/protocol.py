"""The request and response bodies of `POST /predict`, and their size limits."""

import codecs
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, TypeAdapter, ValidationError

from gnnspec.errors import GnnspecError

MAX_MOLECULES = 1000
MAX_SMILES_LENGTH = 2000
MAX_TOP = 1000
_JSON = TypeAdapter[Any](Any, config=ConfigDict(ser_json_inf_nan="null"))

Row = dict[str, Any]
TableName = Annotated[str, StringConstraints(pattern=r"^[\w -]{1,100}$")]


@dataclass(frozen=True)
class Limits:
    max_bytes: int
    """The maximum size of a request body."""
    max_rows: int
    """The limit on the ids and tables of one request combined, and on its response."""
    max_pending: int = 1024
    """The number of requests that are being received, queued or computed."""


class RequestError(GnnspecError):
    def __init__(self, field: str, message: str, status: int = 422) -> None:
        super().__init__(message)
        self.field, self.status = field, status


class PredictRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    ids: list[int | str] | None = Field(None, description="Rows of the served graph.")
    tables: dict[TableName, list[Row]] | None = Field(
        None, description="New graphs, as rows by table name. With `ids`, rows to attach."
    )
    smiles: list[str | Row] | None = Field(
        None, description="Molecules, as SMILES or as rows that have the model's input columns."
    )
    attach: bool = Field(False, description="Attach `tables` to the served graph.")
    top: int | None = Field(None, ge=1, le=MAX_TOP, description="Links to rank per source.")


class PredictResponse(BaseModel):
    predictions: list[Row] = Field(description="The rows that `gnnspec predict` writes.")
    notes: list[str] = Field([], description="Warnings about the input, if there are any.")


class ErrorResponse(BaseModel):
    field: str
    detail: str


class Reply(NamedTuple):
    status: int
    body: bytes


def make_reply(rows: list[Row], notes: list[str]) -> Reply:
    body: dict[str, Any] = {"predictions": rows, **({"notes": notes} if notes else {})}
    return Reply(200, _JSON.dump_json(body))


def make_error_reply(error: RequestError) -> Reply:
    return Reply(error.status, _JSON.dump_json({"field": error.field, "detail": str(error)[:2000]}))


def parse_request(body: bytes, limits: Limits) -> PredictRequest:
    try:
        request = PredictRequest.model_validate_json(body.removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        detail = error.errors(include_input=False)[0]
        # The location of a union's error ends with the name of the alternative that was tried.
        location = detail["loc"][: 3 if detail["loc"][:1] == ("tables",) else 2] or ("body",)
        field = str(location[0]) + "".join(
            f"[{component}]" if isinstance(component, int) else f".{component}"
            for component in location[1:]
        )
        message = _ELEMENT_ERRORS.get(str(location[0])) if location[1:] else None
        status = 400 if detail["type"] == "json_invalid" else 422
        raise RequestError(field, f"`{field}`: {message or detail['msg']}", status) from None
    if request.smiles is not None and (request.ids is not None or request.tables is not None):
        raise RequestError("smiles", "`smiles` cannot be combined with `ids` or `tables`")
    if request.attach and request.tables is None:
        raise RequestError("attach", "`attach` requires `tables`")
    if request.smiles is None and request.ids is None and request.tables is None:
        raise RequestError("body", "the body must have `ids`, `tables` or `smiles`")
    row_count = 0
    for field, rows in (("ids", request.ids or ()), *(request.tables or {}).items()):
        if (row_count := row_count + len(rows)) > limits.max_rows:
            field = field if rows is request.ids else f"tables.{field}"
            message = (
                f"`{field}` exceeds the limit of {limits.max_rows:,} rows per request"
                f", got {row_count:,}"
            )
            raise RequestError(field, message, 413)
    for name, table_rows in (request.tables or {}).items():
        check_cell_count(f"tables.{name}", table_rows, limits)
    return request


def check_cell_count(field: str, rows: list[Row], limits: Limits) -> None:
    """Rows with different keys expand to a table that may be far larger than the body."""
    cell_count = len(rows) * len({name for row in rows for name in row})
    if cell_count > limits.max_bytes:
        raise RequestError(
            field, f"`{field}` exceeds {limits.max_bytes:,} cells, got {cell_count:,}", 413
        )


_ELEMENT_ERRORS = {
    "ids": "an id must be an integer or a string",
    "smiles": "a molecule must be a string or an object",
}
