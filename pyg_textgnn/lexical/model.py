"""The linear model, and the sample of documents and n-grams that it is fitted on."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array, hstack, issparse, vstack

from pyg_textgnn.lexical import ngrams, svm
from pyg_textgnn.lexical.ngrams import CHUNK_TOKENS, KeyIndex, NGramBatch, count_documents
from pyg_textgnn.lexical.pairs import PAIR_BLOCK_NORMS, PairNGramBatch
from pyg_textgnn.text import TokenizedCorpus
from pyg_textgnn.text.pairs import find_prompts
from pyg_textgnn.utils.errors import InputError

logger = logging.getLogger("pyg_textgnn")

MAX_FEATURES = 2**20
MAX_RARE_FEATURES = 2**16  # With more, words of a single document add size but no accuracy to dense weights.
MAX_WEIGHTS = 12_000_000  # In a saved model each takes two bytes, or four if the weights are sparse.

# Dense weights are more accurate while MAX_WEIGHTS covers the informative n-grams. Small classes depend on
# rare n-grams, so they switch to sparse weights earlier.
MAX_DENSE_CLASSES = 400
MAX_DENSE_SMALL_CLASSES = 100
SMALL_CLASS_SIZE = 30  # The mean number of documents per class.

MAX_ENTRIES = 80_000_000  # Non-zero counts in a sample, at 16 bytes each: about 25 million tokens.
MAX_CANDIDATES = 6 * 2**20  # Beyond this many candidate n-grams, the rarer half is pruned.
PRIORITY_DOCUMENTS_PER_CLASS = 50  # These are sampled first, so that no rare class is lost.
IDF_POWER = 0.75  # Below 1, because the naive Bayes scaling of the SVM already downweights common words.


class LexicalModel:
    """A linear model over TF-IDF features of words, word bigrams, character n-grams and token shapes.

    For classes, a score is a one-vs-rest margin: about 1 for a class that applies, and -1 for one that does
    not. For numeric targets, it is the prediction of a ridge regression that also has the document's log
    length as a feature, and "classes" in the shapes below are targets. The model uses neither torch nor a
    global random generator, so it can be fitted in any thread.

    Args:
        random_state: The seed of the document sample and of the solver.

    Attributes:
        key_index: Maps n-gram keys to feature columns.
        idf: `(features,)`: the inverse document frequencies.
        weights: `(features, classes)`. Sparse if there are many classes.
        bias: `(classes,)`.
        length_weights: For regression, `(targets,)`: the coefficients of `log(1 + tokens)`.
        scale: For regression, `(targets,)`: the unit of `weights`, which keeps them in the range of fp16.
        prompts: For text pairs, the result of `find_prompts`. `PairNGramBatch` describes their features.
        fold_scores: The out-of-fold scores `(documents, classes)` of each of the `folds` passed to `fit`.
    """

    weights: np.ndarray | csr_array
    length_weights: np.ndarray | None = None
    scale: np.ndarray | None = None
    prompts: np.ndarray | None = None

    def __init__(self, random_state: int = 0) -> None:
        self.random_state = random_state

    def fit(
        self,
        corpus: TokenizedCorpus,
        targets: csr_array | np.ndarray,
        exclusive: bool = False,
        sample_weight: np.ndarray | None = None,
        folds: Sequence[np.ndarray] = (),
    ) -> Self:
        """Fit the model to all documents.

        Args:
            corpus: The training documents.
            targets: `(documents, classes)`: a sparse indicator matrix for classification, or a dense
                array of finite numbers for regression.
            exclusive: Whether each document has exactly one class.
            sample_weight: `(documents,)`. Only ratios matter, and a document with weight 0 is ignored.
            folds: Arrays of document indices. Each is scored by a model fitted without it.

        Returns:
            This model.

        Raises:
            InputError: If `corpus`, `targets` and `sample_weight` differ in length.
        """
        weight = np.ones(len(corpus)) if sample_weight is None else np.asarray(sample_weight, np.float64)
        if not len(corpus) == targets.shape[0] == len(weight):
            raise InputError(f"targets and sample_weight need a row for each of the {len(corpus)} documents")
        rows = np.flatnonzero(weight)
        num_classes = targets.shape[1]
        labels = targets if isinstance(targets, csr_array) else csr_array(targets.shape)
        order, min_documents = _draw_sampling_order(labels[rows], np.random.default_rng(self.random_state))
        has_small_classes = len(rows) < SMALL_CLASS_SIZE * num_classes
        max_dense_classes = MAX_DENSE_SMALL_CLASSES if has_small_classes else MAX_DENSE_CLASSES
        is_sparse = issparse(targets) and num_classes > max_dense_classes
        max_features = MAX_FEATURES if is_sparse else min(MAX_FEATURES, MAX_WEIGHTS // num_classes)
        max_rare_features = MAX_FEATURES if is_sparse else MAX_RARE_FEATURES
        self.prompts = None if corpus.pair_starts is None else find_prompts(corpus.select(rows))
        limits = min_documents, max_features, max_rare_features
        # Duplicate groups do not cover a text that many pairs share, so its numbers are redacted instead.
        redacted = corpus if corpus.pair_starts is None else corpus.redact_private_numbers(rows)
        sample = _TrainingSample(redacted, rows[order], self._make_batch, *limits)
        if len(sample.documents) < len(rows):
            logger.info(
                f"to bound memory, the linear model is fitted on a sample of {len(sample.documents):,} "
                "documents that covers every class"
            )
        self.key_index = sample.key_index
        targets = targets[sample.documents]
        weight = weight[sample.documents] / weight[rows].mean()

        self.fold_scores = []
        for fold in [*folds, rows[:0]]:  # The last model, which excludes nothing, is the one that is kept.
            fold_weight = weight * ~np.isin(sample.documents, fold)
            self.idf = sample.compute_idf(fold_weight > 0)
            features = self._compute_features(sample.counts)
            if isinstance(targets, csr_array):
                self._fit_svms(features, targets.astype(bool), fold_weight, exclusive, is_sparse)
            else:
                self._fit_ridge(features, corpus.lengths[sample.documents], targets, fold_weight)
            del features  # Free the values before the next fold computes its own.
            values = self.weights.data if isinstance(self.weights, csr_array) else self.weights
            values[:] = values.astype(np.float16)  # The saved precision, so that saving changes no score.
            self.fold_scores.append(self.predict_scores(corpus.select(fold)))
        self.fold_scores.pop()
        return self

    def _fit_svms(
        self, features: csr_array, targets: csr_array, weight: np.ndarray, exclusive: bool, is_sparse: bool
    ) -> None:
        blocks = ngrams.get_blocks(self.key_index.keys)
        rng = np.random.default_rng(self.random_state)
        if is_sparse:
            self.weights, self.bias = svm.fit_sparse_weights(
                features, targets, weight, exclusive, MAX_WEIGHTS, rng
            )
        elif exclusive and targets.shape[1] == 2:  # The SVM of class 0 is the negation of that of class 1.
            weights, bias = svm.fit_dense_weights(features, blocks, targets[:, 1:], weight, rng)
            self.weights = np.hstack([-weights, weights])
            self.bias = np.hstack([-bias, bias])
        else:
            self.weights, self.bias = svm.fit_dense_weights(features, blocks, targets, weight, rng)
        self.length_weights = self.scale = None

    def _fit_ridge(
        self, features: csr_array, lengths: np.ndarray, targets: np.ndarray, weight: np.ndarray
    ) -> None:
        columns = np.column_stack([np.log1p(lengths), targets])
        # A fold that holds out every sampled document leaves no statistics: it predicts 0.
        probabilities = weight / (weight.sum() or 1)
        mean = probabilities @ columns
        columns -= mean
        std = np.sqrt(probabilities @ columns[:, 1:] ** 2)
        self.scale = np.where(std > 0, std, 1)
        features = hstack([features, csr_array(columns[:, :1].astype(np.float32))], "csr")
        rng = np.random.default_rng(self.random_state)
        weights, bias = svm.fit_ridge_weights(features, columns[:, 1:] / self.scale, weight, rng)
        self.weights = weights[:-1]
        self.length_weights = self.scale * weights[-1]
        self.bias = mean[1:] + self.scale * bias - mean[0] * self.length_weights

    def predict_scores(self, corpus: TokenizedCorpus) -> np.ndarray:
        """Return the scores `(documents, classes)` of `corpus`: float32, or float64 for regression."""
        chunks = corpus.iter_chunks(CHUNK_TOKENS) if corpus.lengths.sum() > CHUNK_TOKENS else [corpus]
        counts = (self._make_batch(chunk).count_ngrams(self.key_index) for chunk in chunks)
        scores = [self._apply_weights(self._compute_features(each)) for each in counts]
        if self.length_weights is None:
            return np.concatenate(scores) + self.bias
        return np.concatenate(scores) + self.bias + np.outer(np.log1p(corpus.lengths), self.length_weights)

    def compute_token_scores(self, document: TokenizedCorpus) -> np.ndarray:
        """Attribute the scores of one document to its tokens.

        Args:
            document: A corpus of one document.

        Returns:
            `(tokens, classes)`. The sum over tokens, plus `bias`, is the document's scores.

        Raises:
            InputError: If the corpus does not have exactly one document.
        """
        if len(document) != 1:
            raise InputError(f"compute_token_scores takes one document, not {len(document)}")
        batch = self._make_batch(document)
        counts = batch.count_ngrams(self.key_index)
        value_per_count = np.zeros(len(self.key_index), np.float32)
        value_per_count[counts.indices] = self._compute_features(counts).data / counts.data
        features = batch.count_ngrams(self.key_index, per_token=True)
        features.data *= value_per_count[features.indices]
        # A bigram is counted at its second token. Move half of its score to the first.
        is_bigram = ngrams.get_blocks(self.key_index.keys[features.indices]) == ngrams.BIGRAMS
        bigram_halves = self._apply_weights(ngrams.replace_values(features, features.data * is_bigram / 2))
        scores = self._apply_weights(features) - bigram_halves
        scores[:-1] += bigram_halves[1:]
        if self.length_weights is not None:  # The tokens divide the length term equally.
            scores += self.length_weights * np.log1p(len(scores)) / max(len(scores), 1)
        return scores

    def get_state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the JSON-serializable settings, and the arrays for safetensors."""
        arrays = {"keys": self.key_index.keys.view(np.int64), "idf": self.idf, "bias": self.bias}
        if isinstance(self.weights, csr_array):
            arrays["weights"] = self.weights.data.astype(np.float16)
            arrays["classes"] = self.weights.indices.astype(np.int16 if len(self.bias) <= 2**15 else np.int32)
            arrays["pointers"] = self.weights.indptr
        else:
            arrays["weights"] = self.weights.astype(np.float16)
        if self.length_weights is not None and self.scale is not None:
            arrays |= {"length_weights": self.length_weights, "scale": self.scale}
        if self.prompts is not None:
            arrays["prompts"] = self.prompts.view(np.int64)
        return {"random_state": int(self.random_state)}, arrays

    @classmethod
    def from_state(cls, settings: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        """Restore a model from the result of :meth:`get_state`.

        Raises:
            InputError: If the shapes or indices of `arrays` are inconsistent.
        """
        model = cls(settings["random_state"])
        model.key_index = KeyIndex(arrays["keys"].view(np.uint64).copy())
        model.idf = arrays["idf"].astype(np.float32)
        model.bias = arrays["bias"]
        model.length_weights = arrays.get("length_weights")
        model.scale = arrays.get("scale")
        model.prompts = arrays["prompts"].view(np.uint64) if "prompts" in arrays else None
        model.weights = arrays["weights"].astype(np.float32)
        shape = (len(model.key_index), len(model.bias))
        mismatch = InputError("the arrays of the saved linear model do not match: train the model again")
        if "classes" in arrays:
            try:
                model.weights = csr_array((model.weights, arrays["classes"], arrays["pointers"]), shape=shape)
                model.weights.check_format()
            except ValueError:
                raise mismatch from None
        if model.idf.shape != shape[:1] or model.weights.shape != shape:
            raise mismatch
        return model

    def _make_batch(self, corpus: TokenizedCorpus) -> NGramBatch:
        return NGramBatch(corpus) if self.prompts is None else PairNGramBatch(corpus, self.prompts)

    def _compute_features(self, counts: csr_array) -> csr_array:
        norms = ngrams.BLOCK_NORMS if self.prompts is None else PAIR_BLOCK_NORMS
        return ngrams.compute_tfidf(counts, self.key_index, self.idf, norms)

    def _apply_weights(self, features: csr_array) -> np.ndarray:
        product = features @ self.weights
        if self.scale is not None:
            return product * self.scale
        return product.toarray() if issparse(product) else product


class _TrainingSample:
    """The n-gram counts of a sample of documents, computed once and shared by the models of all folds.

    Args:
        corpus: All documents.
        order: Document indices, which are taken in order until the sample has `MAX_ENTRIES` entries.
        make_batch: Computes the n-gram keys of documents.
        min_documents: The number of documents to take regardless of that limit.
        max_features: The maximum number of n-grams. The most frequent are kept.
        max_rare_features: If there are at most this many digit-free words and character n-grams, those
            that occur in only one document are kept too.

    Attributes:
        documents: The corpus index of each row of `counts`.
        min_frequencies: The document frequency that each n-gram needs. It is 2 for bigrams and for n-grams
            of words with a digit, so that a saved model leaks no phrase or number of a single document.
            A group of near-duplicates counts as one document.
    """

    def __init__(
        self,
        corpus: TokenizedCorpus,
        order: np.ndarray,
        make_batch: Callable[[TokenizedCorpus], NGramBatch],
        min_documents: int,
        max_features: int,
        max_rare_features: int,
    ) -> None:
        corpus = corpus.select(order)
        is_first = np.zeros(len(order), bool)  # Duplicates do not add to document frequencies.
        is_first[corpus.find_unique_documents()] = True
        num_documents, keys, statistics = _collect_candidates(corpus, make_batch, is_first, min_documents)

        frequencies, is_digit_free = statistics[:, 0], statistics[:, 1] > 0
        min_frequencies = np.where(is_digit_free & (is_digit_free.sum() <= max_rare_features), 1, 2)
        selected = np.flatnonzero((min_frequencies == 1) | (frequencies >= 2))
        selected = selected[_select_most_frequent(frequencies[selected], max_features)]
        self.documents = order[:num_documents]
        self.is_first = is_first[:num_documents]
        self.key_index = KeyIndex(keys[selected])
        self.min_frequencies = min_frequencies[selected]
        corpus = corpus.select(slice(num_documents))
        chunks = corpus.iter_chunks(CHUNK_TOKENS)
        self.counts = vstack([make_batch(chunk).count_ngrams(self.key_index) for chunk in chunks], "csr")

        is_allowed = _count_groups(self.counts, corpus.duplicate_groups) >= self.min_frequencies
        if not is_allowed.all():
            self.key_index = KeyIndex(self.key_index.keys[is_allowed])
            self.min_frequencies = self.min_frequencies[is_allowed]
            self.counts = self.counts[:, is_allowed]

    def compute_idf(self, row_mask: np.ndarray) -> np.ndarray:
        """Return each n-gram's inverse document frequency in the rows of `row_mask`, or 0 if too rare."""
        row_mask = row_mask & self.is_first
        frequencies = count_documents(self.counts, row_mask)
        idf = (1 + np.log((1 + int(row_mask.sum())) / (1 + frequencies))) ** IDF_POWER
        return idf * (frequencies >= self.min_frequencies)


def _count_groups(counts: csr_array, groups: np.ndarray) -> np.ndarray:
    """Return, for each column, the number of distinct `groups` among the rows with an entry in it."""
    is_singleton = np.bincount(groups)[groups] == 1
    rows = np.flatnonzero(~is_singleton)  # Only these rows need the slow sparse product.
    membership = csr_array(
        (np.ones(len(rows), np.float32), (groups[rows], np.arange(len(rows)))), (groups.max() + 1, len(rows))
    )
    group_counts = membership @ counts[rows]
    return count_documents(counts, is_singleton) + np.bincount(
        group_counts.indices, minlength=counts.shape[1]
    )


def _draw_sampling_order(targets: csr_array, rng: np.random.Generator) -> tuple[np.ndarray, int]:
    """Return a permutation of the rows of `targets`, and the length of a prefix that covers every class."""
    order = rng.permutation(targets.shape[0])
    by_class = targets[order].tocsc()
    rank_in_class = np.arange(by_class.nnz) - by_class.indptr[:-1].repeat(np.diff(by_class.indptr))
    ranks = np.full(len(order), PRIORITY_DOCUMENTS_PER_CLASS)
    np.minimum.at(ranks, by_class.indices, rank_in_class)
    return order[np.argsort(ranks, kind="stable")], int((ranks == 0).sum())


def _select_most_frequent(frequencies: np.ndarray, max_count: int) -> np.ndarray | slice:
    if len(frequencies) <= max_count:
        return slice(None)
    return np.sort(np.argsort(-frequencies, kind="stable")[:max_count])


def _merge_candidates(tables: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Merge pairs of sorted keys and statistics, summing the statistics of equal keys."""
    keys, statistics = map(np.concatenate, zip(*tables, strict=True))
    order = keys.argsort(kind="stable")  # A stable sort only has to merge the sorted runs.
    keys = keys[order]
    starts = np.flatnonzero(np.diff(keys, prepend=~keys[:1]))
    return keys[starts], np.add.reduceat(statistics.take(order, axis=0), starts)


def _collect_candidates(
    corpus: TokenizedCorpus,
    make_batch: Callable[[TokenizedCorpus], NGramBatch],
    is_first: np.ndarray,
    min_documents: int,
) -> tuple[int, np.ndarray, np.ndarray]:
    """Return the number of documents that fit in `MAX_ENTRIES`, their keys, and statistics `(keys, 2)`.

    Column 0 is a key's document frequency. Column 1 is positive if it comes from a word without a digit.
    """
    tables = []
    num_documents = 0
    num_entries = 0
    for chunk in corpus.iter_chunks(CHUNK_TOKENS):
        batch = make_batch(chunk)
        key_index = KeyIndex(batch.get_unique_keys())
        counts = batch.count_ngrams(key_index)
        statistics = np.zeros((len(key_index), 2), np.float32)
        statistics[:, 0] = count_documents(counts, is_first[num_documents:][: len(chunk)])
        statistics[key_index.find_columns(batch.get_digit_free_keys()), 1] = 1
        tables.append((key_index.keys, statistics))
        if sum(len(keys) for keys, _ in tables) > MAX_CANDIDATES:
            keys, statistics = _merge_candidates(tables)
            selected = _select_most_frequent(statistics[:, 0], MAX_CANDIDATES // 2)
            tables = [(keys[selected], statistics[selected])]
        num_documents += len(chunk)
        num_entries += counts.nnz
        if num_entries >= MAX_ENTRIES and num_documents >= min_documents:
            break
    return num_documents, *_merge_candidates(tables)
