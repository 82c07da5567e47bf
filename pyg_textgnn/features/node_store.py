"""Storage of the raw values of one node feature as flat arrays."""

import json
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
from torch import Tensor
from torch_geometric.data import Data

from pyg_textgnn.features.node_feature import NodeFeature, SpanValues, TransformFeature
from pyg_textgnn.graph.collation import CorpusGraphs, get_token_nodes
from pyg_textgnn.graph.plugins import EncodedDocuments, get_type_names
from pyg_textgnn.graph.spans import SpanValidator, is_list
from pyg_textgnn.text import Document, Tokenizer
from pyg_textgnn.utils.arrays import Append, concatenate_ranges, store_arrays
from pyg_textgnn.utils.errors import InputError

MAX_CATEGORIES = 100_000

_DTYPES = {"numbers": np.float32, "category": np.int32, "counts": np.int64, "metadata": np.uint8}

Values = Sequence[Any] | np.ndarray


class NodeStore:
    """The values that `feature` gives the nodes of `graphs`, before any encoding.

    A token feature reads complete documents, so a token has one value in all windows that contain it. Any
    other feature reads each window, because virtual nodes belong to a window.

    Args:
        feature: The fitted node feature.
        graphs: The graphs of the corpus.
        virtual_type: The type of the virtual nodes that the feature describes, or None.

    Attributes:
        categories: The distinct values of a categorical feature.
        channels: The size of a value of a numeric feature, and otherwise 0.
        rows: Indices into `categories` of shape `[num_values]`, or numbers of shape `[num_values, channels]`.
            A missing value is -1 or NaN. A document whose values are all missing has no rows.
        node_count: The number of nodes that the feature describes.
    """

    def __init__(self, feature: NodeFeature, graphs: CorpusGraphs, virtual_type: int | None) -> None:
        self.graphs = graphs
        self.channels = 0
        self.node_count = 0
        self._virtual_type = virtual_type
        self._is_token_level = virtual_type is None and not isinstance(feature, TransformFeature)
        self._kind = feature.kind
        self._infers_kind = feature.kind is None
        self._category_ids: dict[str, int] = {}
        documents = graphs.encoded_windows
        if self._is_token_level and graphs.has_windows:
            documents = EncodedDocuments(graphs.corpus, graphs.vocabulary)
        inputs = documents if self._is_token_level else graphs
        directory = graphs.get_cache_directory("features", feature, lambda: [inputs.fingerprint])
        arrays = store_arrays(directory, _DTYPES, partial(self._write_documents, feature, documents))
        self.categories, self.channels, self.node_count, span_counts = json.loads(
            arrays["metadata"].tobytes()
        )
        self.rows = arrays["numbers"].reshape(-1, self.channels) if self.channels else arrays["category"]
        self._row_counts = np.array(arrays["counts"])
        self._row_starts = self._row_counts.cumsum() - self._row_counts
        graphs.warn_unmatched_spans(feature, "spans", *span_counts)

    def count_groups(self) -> np.ndarray:
        """Return the number of groups of near-duplicate documents that contain each category."""
        group_ids = (self.graphs.corpus if self._is_token_level else self.graphs.windows).duplicate_groups
        keys = (group_ids.repeat(self._row_counts) << 32 | self.rows)[self.rows >= 0]
        return np.bincount(np.unique(keys) & 0xFFFFFFFF, minlength=len(self.categories))

    def gather_values(self, batch: Data, documents: np.ndarray, missing_value: Any) -> tuple[np.ndarray, Any]:
        """Return the nodes of `batch` that the feature describes, and their entries of `rows`.

        A merged word node is listed once per token. A node without a row gets the array `missing_value`.
        """
        graphs = self.graphs
        row_groups = graphs.get_window_indices(documents)  # The entry of `_row_counts` for each node.
        if self._is_token_level:
            windows = graphs.windows.select(row_groups)
            nodes = get_token_nodes(windows, np.flatnonzero(batch.position.numpy() >= 0), graphs.merge_words)
            row_groups = documents[batch.batch.numpy()[nodes]]
            offsets = windows.get_positions() - graphs.corpus.starts[row_groups]
        else:
            nodes = np.arange(len(batch.x))
            counts = self._row_counts[row_groups]
            if self._virtual_type is not None:
                nodes = nodes[batch.x.numpy() == len(graphs.vocabulary) + self._virtual_type]
                counts = graphs.virtual_counts[self._virtual_type][row_groups]
            row_groups = row_groups.repeat(counts)
            offsets = concatenate_ranges(np.zeros_like(counts), counts)
        has_row = self._row_counts[row_groups] > 0
        values = np.full((len(nodes), *missing_value.shape), missing_value)
        rows = self.rows[(self._row_starts[row_groups] + offsets)[has_row]]
        values[has_row] = rows.reshape(len(rows), *missing_value.shape)
        return nodes, values

    def _write_documents(self, feature: NodeFeature, documents: EncodedDocuments, append: Append) -> None:
        validator = SpanValidator()
        for index, document in enumerate(documents):
            with documents.annotate_errors(feature, index):
                if isinstance(feature, TransformFeature):
                    values = feature.compute_values(self.graphs.build_window_arrays(np.array([index])))
                    self._write_values(values, append)
                    continue
                result = feature(document)
                if isinstance(result, SpanValues):
                    validator.add_usages(
                        [result.span_usage], document.text, documents.corpus.get_row_number(index)
                    )
                    result = result.values
                self._write_values(self._align_values(result, document, index), append)
        span_counts = validator.validate_offsets(f"node feature {get_type_names(feature)[0]!r}")
        metadata = [list(self._category_ids), self.channels, self.node_count, span_counts]
        append("metadata", bytearray(json.dumps(metadata), "ascii"))

    def _align_values(self, values: Any, document: Document, index: int) -> Values:
        """Convert the result of a feature to a sequence with one value per node."""
        size = len(document)
        if self._virtual_type is not None:
            size = int(self.graphs.virtual_counts[self._virtual_type][index])
        if isinstance(values, Tensor):
            values = values.detach().cpu().numpy()
        if _is_missing(values) or np.isscalar(values):
            return [values] * size
        if isinstance(values, Mapping) or not isinstance(values, Iterable):
            raise InputError(f"Expected a list with a value for each node, but got {reprlib.repr(values)}.")
        values = values if is_list(values) else list(values)
        if len(values) == size:
            return values
        if not len(values) and document.tokens == [""]:  # The padding token of an empty text.
            return [None] * size
        if self._virtual_type is not None:
            raise InputError(f"Got {len(values)} values for {size} virtual nodes: return one for each.")
        # Precomputed values cover the complete text, including the tokens that truncation drops.
        corpus = self.graphs.corpus
        tokenizer = cast(Tokenizer, corpus.tokenizer)
        unlimited_tokenizer = Tokenizer.from_state(
            {**tokenizer.get_state(), "max_tokens": None}, tokenizer.split
        )
        complete = unlimited_tokenizer(corpus.records[corpus.rows[index]])
        tokens = complete.tokens
        if len(values) == complete.pair_start < len(tokens):  # They describe only the first text of a pair.
            values = [*values, *[None] * (len(tokens) - len(values))]
        if len(values) == len(tokens):
            counts = np.array([document.pair_start, size - document.pair_start])
            bounds = np.array([0, complete.pair_start, len(tokens)])
            kept = concatenate_ranges(bounds[:2] if tokenizer.keep == "head" else bounds[1:] - counts, counts)
            return values[kept] if isinstance(values, np.ndarray) else [values[i] for i in kept.tolist()]
        raise InputError(
            f"Got {len(values)} values for the {len(tokens)} tokens {reprlib.repr(tokens)}: pass one each. "
            'If the values belong to other tokens, add those to the record as "tokens", '
            "or use [[start, end], value] pairs."
        )

    def _write_values(self, values: Values, append: Append) -> None:
        self.node_count += len(values)
        first_value = next((value for value in values if not _is_missing(value)), None)
        append("counts", 0 if first_value is None else len(values))
        if first_value is None:
            return
        self._kind = self._kind or ("categories" if isinstance(first_value, str) else "numbers")
        is_categorical = self._kind == "categories"
        if not is_categorical and isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
            append("numbers", self._convert_numbers(values))
            return
        for value in values if self._infers_kind else ():
            if isinstance(value, str) != is_categorical and not _is_missing(value):
                raise InputError(
                    f"Got both strings and other values, such as {reprlib.repr(value)}: use one type, "
                    'or set kind to "categories" or "numbers", as field:NAME:categories does.'
                )
        if is_categorical:
            append("category", list(map(self._get_category_id, values)))
        else:
            missing_value = [np.nan] * len(first_value) if is_list(first_value) else np.nan
            append("numbers", self._convert_numbers([missing_value if _is_missing(v) else v for v in values]))

    def _get_category_id(self, value: Any) -> int:
        if type(value) is str and value in self._category_ids:
            return self._category_ids[value]
        if _is_missing(value):
            return -1
        if not np.isscalar(value):
            raise InputError(f"A category must be one string or number, not {reprlib.repr(value)}.")
        # pandas converts an integer column with missing values to floats.
        name = str(int(value) if isinstance(value, float | np.floating) and value.is_integer() else value)
        category_id = self._category_ids.setdefault(name, len(self._category_ids))
        if category_id >= MAX_CATEGORIES:
            raise InputError(
                f"The values exceed the limit of {MAX_CATEGORIES:,} categories: merge rare ones."
            )
        return category_id

    def _convert_numbers(self, values: Values) -> np.ndarray:
        try:
            with np.errstate(over="ignore"):
                numbers = np.array(values, np.float32).reshape(len(values), -1)
        except OverflowError:
            numbers = np.array([[np.inf]])
        except (TypeError, ValueError):
            raise InputError(
                f"The values must be strings, numbers, or vectors of one size, not {reprlib.repr(values)}."
            ) from None
        channels = numbers.shape[1]
        if np.isinf(numbers).any():
            raise InputError("A value is infinite or too large for float32.")
        if self._kind == "mark" and (
            channels != 1 or not ((numbers == 0) | (numbers == 1) | np.isnan(numbers)).all()
        ):
            raise InputError("The values of a mark must be true or false.")
        if self.channels not in (0, channels):
            raise InputError(f"Got vectors of size {channels} after vectors of size {self.channels}.")
        self.channels = channels
        return numbers


def _is_missing(value: Any) -> bool:
    if value is None or isinstance(value, str):
        return not value
    return (
        bool(value != value) if isinstance(value, (float, np.floating)) else type(value).__name__ == "NAType"
    )
