"""Encodes `text` attributes as bags of tokens, or with a pretrained sentence encoder."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gnnspec.core.filesystem import get_cache_directory, write_atomically
from gnnspec.core.schema import Attribute, Record
from gnnspec.data import disk
from gnnspec.data.dataset import Array, Categories, DataError
from gnnspec.data.readers.source import import_optional, wrap_read_errors

_ENCODER_FILES = ("onnx/model.onnx", "tokenizer.json")
_MAX_ENCODER_TOKENS = 256
_ENCODER_BATCH_SIZE = 32


class TextEncoding(Record):
    width: int
    tokens: tuple[str, ...] = ()
    """The token of each feature, if there is no `encoder`."""
    encoder: str | None = None

    def encode_column(self, column: Categories) -> Array:
        """Return `[rows, width]` features. An empty cell is all zeros."""
        if self.encoder:
            vectors = _embed_texts(self.encoder, column.names, self.width)
        else:
            vectors = disk.allocate_zeros((len(column.names) + 1, self.width), np.uint8)
            pairs = _tokenize_texts(column.names)
            codes = pc.index_in(pairs["token"], pa.array(self.tokens, pa.string())).fill_null(-1)
            is_known = np.asarray(codes) >= 0
            vectors[np.asarray(pairs["text"])[is_known], np.asarray(codes)[is_known]] = 1
        row_slices = disk.iterate_slices(len(column.codes), max(1, disk.CHUNK_ROWS // self.width))
        return disk.concatenate_chunks(vectors[column.codes[rows]] for rows in row_slices)


def fit_text_encoding(attribute: Attribute, column: Categories) -> TextEncoding:
    """Select the tokens that occur in the most rows of `column`."""
    [width] = attribute.shape
    if attribute.encoder:
        return TextEncoding(width=width, encoder=attribute.encoder)
    row_counts = np.bincount(column.codes + 1, minlength=len(column.names) + 1)[1:]
    pairs = _tokenize_texts(column.names)
    pairs = pairs.append_column("rows", pa.array(row_counts[np.asarray(pairs["text"])]))
    totals = pairs.filter(pc.field("rows") > 0).group_by("token").aggregate([("rows", "sum")])
    ranked_tokens = totals.sort_by([("rows_sum", "descending"), ("token", "ascending")])
    return TextEncoding(width=width, tokens=tuple(ranked_tokens["token"][:width].to_pylist()))


def _tokenize_texts(texts: tuple[str, ...]) -> pa.Table:
    """Return the distinct pairs of an index into `texts` and a lowercase word."""
    words = pc.split_pattern_regex(
        pc.utf8_lower(pa.array(texts, pa.large_string())), r"[^\pL\pM\pN]+"
    )
    pairs = pa.table({"text": pc.list_parent_indices(words), "token": pc.list_flatten(words)})
    return pairs.filter(pc.field("token") != "").group_by(["text", "token"]).aggregate([])


def _embed_texts(encoder: str, texts: tuple[str, ...], width: int) -> Array:
    """Return an embedding for each of `texts`, followed by a row of zeros."""
    model_path, tokenizer_path = _find_encoder_files(encoder)
    identity = [str(model_path.resolve()), model_path.stat().st_mtime_ns, width, texts]
    digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
    path = get_cache_directory() / "text" / f"{digest}.npy"
    if not path.exists():
        vectors = disk.allocate_zeros((len(texts) + 1, width), np.float32)
        _run_encoder(model_path, tokenizer_path, texts, vectors)
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.save(file, vectors)
    return np.asarray(np.load(path, "r", allow_pickle=False))


def _find_encoder_files(encoder: str) -> list[Path]:
    """`encoder` is a local directory, or the name of a model on the Hugging Face Hub."""
    if Path(encoder).is_dir():
        paths = [Path(encoder, name) for name in _ENCODER_FILES]
        if missing := [path for path in paths if not path.is_file()]:
            raise DataError(f"{missing[0]}: the text encoder has no such file")
        return paths
    hub = import_optional("huggingface_hub", "text")
    errors = import_optional("huggingface_hub.errors", "text")
    with wrap_read_errors(f"the text encoder `{encoder}`", errors.EntryNotFoundError, ValueError):
        return [Path(hub.hf_hub_download(encoder, name)) for name in _ENCODER_FILES]


def _run_encoder(
    model_path: Path, tokenizer_path: Path, texts: tuple[str, ...], vectors: Array
) -> None:
    """Fill `vectors` with the normalized mean of each text's token embeddings."""
    import onnxruntime

    tokenizers = import_optional("tokenizers", "text")
    with wrap_read_errors(tokenizer_path, ValueError):
        tokenizer = tokenizers.Tokenizer.from_file(tokenizer_path).compile()
    truncation = tokenizers.Truncation(max_length=_MAX_ENCODER_TOKENS)
    session = onnxruntime.InferenceSession(model_path, providers=["CPUExecutionProvider"])
    # Texts of similar length share a batch, which minimizes padding.
    order = np.argsort([len(text) for text in texts], kind="stable")
    for start in range(0, len(texts), _ENCODER_BATCH_SIZE):
        rows = order[start : start + _ENCODER_BATCH_SIZE]
        encoded = tokenizer.encode_batch(
            [texts[row] for row in rows], padding=tokenizers.Padding(), truncation=truncation
        )
        feed = {
            "input_ids": np.array([item.ids for item in encoded], np.int64),
            "attention_mask": np.array([item.attention_mask for item in encoded], np.int64),
            "token_type_ids": np.array([item.type_ids for item in encoded], np.int64),
        }
        states = session.run(None, {x.name: feed[x.name] for x in session.get_inputs()})[0]
        if states.shape[-1] != vectors.shape[1]:
            raise DataError(
                f"{model_path}: the encoder has {states.shape[-1]} features, not "
                f'{vectors.shape[1]}\nhelp: write `text["ENCODER", {states.shape[-1]}]`'
            )
        sums = (states * feed["attention_mask"][..., None]).sum(axis=1)
        vectors[rows] = sums / np.linalg.norm(sums, axis=1, keepdims=True)
