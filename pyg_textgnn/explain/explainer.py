"""Explains and traces the predictions of an ensemble."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from pyg_textgnn.explain.adapters import AttributionAdapter
from pyg_textgnn.explain.explanation import Explanation, Explanations
from pyg_textgnn.labels.calibration import EnsembleCalibrator
from pyg_textgnn.labels.regression import RegressionTarget
from pyg_textgnn.lexical import LexicalModel
from pyg_textgnn.text import TokenizedCorpus
from pyg_textgnn.utils.device import enable_autocast
from pyg_textgnn.utils.errors import InputError

MAX_TOKENS = 250_000  # Per document. Gradients need several kilobytes per token.
MAX_TRACED_TOKENS = 12
MAX_TRACED_CLASSES = 5


@dataclass
class TextExplainer:
    """Explains and traces a fitted classifier, given its components.

    Args:
        create_adapter: Collates a corpus into one batch of the network, which is in evaluation mode.
        lexical: The linear model, if the classifier has one.
        calibrator: Combines the components' scores.
        classes: The label of each column of the scores.
        device: The network's device.
        dtype: The precision of predictions. Gradients are always in fp32.
    """

    create_adapter: Callable[[TokenizedCorpus], AttributionAdapter]
    lexical: LexicalModel | None
    calibrator: EnsembleCalibrator
    classes: Sequence[Any]
    device: torch.device
    dtype: torch.dtype

    vector_name: ClassVar[str] = "document vector"

    def explain(self, corpora: Iterable[TokenizedCorpus], class_index: int | None) -> Explanations:
        """Attribute the log-odds of a class to the tokens of each document.

        Args:
            corpora: The documents, in chunks that each fit in one batch.
            class_index: The class to explain, or None for each document's most probable class. For
                regression, the target whose prediction is explained, or None for the first.

        Returns:
            One explanation per document, in order.

        Raises:
            InputError: If a document has more than `MAX_TOKENS` tokens.
        """
        corpora = _validate_lengths(corpora)
        # Tensors created in the caller's inference mode could not be differentiated.
        with torch.inference_mode(False), torch.no_grad(), enable_autocast(torch.float32, self.device):
            return Explanations(
                each for corpus in corpora for each in self._explain_batch(corpus, class_index)
            )

    @torch.no_grad()
    def trace(self, corpora: Iterable[TokenizedCorpus]) -> str:
        """Return a table of the forward pass for each document. `corpora` is as for :meth:`explain`."""
        documents = (
            corpus.tokenizer.encode([record])
            for corpus in _validate_lengths(corpora)
            for record in corpus.records
        )
        return "\n\n".join(f"document {i}\n{self._trace_document(each)}" for i, each in enumerate(documents))

    def _predict_scores(self, adapter: AttributionAdapter) -> dict[str, np.ndarray]:
        with enable_autocast(self.dtype, self.device):
            scores = {"graph": adapter.network(adapter.batch).float().cpu().numpy()}
        if self.lexical is not None:
            scores["lexical"] = self.lexical.predict_scores(self._get_output_rows(adapter.corpus))
        return scores

    def _get_output_rows(self, corpus: TokenizedCorpus) -> TokenizedCorpus:
        """Return the view of `corpus` that has one entry for each row of the scores."""
        return corpus

    def _explain_batch(self, corpus: TokenizedCorpus, class_index: int | None) -> Iterator[Explanation]:
        adapter = self.create_adapter(corpus)
        logits = self.calibrator.compute_logits(self._predict_scores(adapter))
        target = self.calibrator.target
        is_regression = isinstance(target, RegressionTarget)
        if is_regression:
            outputs = target.decode(logits).reshape(logits.shape)
            columns = np.full(len(logits), class_index or 0)
            gradients = np.diag(target.scale)[columns]
        else:
            outputs = target.compute_probabilities(logits)
            columns = outputs.argmax(axis=1) if class_index is None else np.full(len(logits), class_index)
            gradients = target.compute_log_odds_gradients(logits, columns)
        weights = {name: np.broadcast_to(w, len(self.classes)) for name, w in self.calibrator.weights.items()}
        network_attributions = adapter.compute_integrated_gradients(gradients)
        for row, diagnostics in enumerate(adapter.compute_diagnostics()):
            document = corpus.get_document(row)
            attributions = {"graph": network_attributions[row]}
            if self.lexical is not None:
                attributions["lexical"] = (
                    self.lexical.compute_token_scores(corpus.select([row])) @ gradients[row]
                )
            yield Explanation(
                document.text,
                document.tokens,
                document.offsets,
                self.classes[columns[row]],
                {} if is_regression else dict(zip(self.classes, outputs[row].tolist(), strict=True)),
                {name: weights[name][columns[row]] * values for name, values in attributions.items()},
                prediction=float(outputs[row, columns[row]]) if is_regression else None,
                **diagnostics,
            )

    def _trace_document(self, document: TokenizedCorpus) -> str:
        adapter = self.create_adapter(document)
        scores = self._predict_scores(adapter)
        logits = self.calibrator.compute_logits(scores)
        if len(logits) == 0:
            return "  no spans"
        target = self.calibrator.target
        outputs = {
            f"{name} scores (x {', '.join(f'{w:.2f}' for w in np.ravel(weight))})": scores[name]
            for name, weight in self.calibrator.weights.items()
        }
        outputs["ensemble logits"] = logits
        if isinstance(target, RegressionTarget):
            outputs["predictions"] = target.decode(logits).reshape(logits.shape)
            top_columns = np.arange(len(self.classes))[:MAX_TRACED_CLASSES]
        else:
            outputs["probabilities"] = target.compute_probabilities(logits)
            top_columns = np.argsort(-outputs["probabilities"][0], kind="stable")[:MAX_TRACED_CLASSES]
        tokens = document.get_document(0).tokens
        rows = [
            (
                "tokens",
                f"{len(tokens)}  {tokens[:MAX_TRACED_TOKENS]}{' ...' * (len(tokens) > MAX_TRACED_TOKENS)}",
            ),
            *((name, _format_stage(stage)) for name, stage in adapter.iter_stages()),
            (self.vector_name, _format_stage(adapter.network.encode(adapter.batch))),
        ]
        for name, values in outputs.items():
            rows.append((name, "  ".join(f"{self.classes[i]!r} {values[0, i]: .3f}" for i in top_columns)))
        width = max(len(name) for name, _ in rows)
        return "\n".join(f"  {name:{width}}  {text}".rstrip() for name, text in rows)


def _format_stage(stage: Tensor | str) -> str:
    if isinstance(stage, str):
        return stage
    shape = f"{list(stage.shape)!s:12}"
    if stage.numel() == 0:
        return shape
    minimum, maximum = torch.aminmax(stage)
    if not stage.is_floating_point():
        return f"{shape}  min {minimum}  max {maximum}"
    std, mean = torch.std_mean(stage.float(), correction=0)
    return f"{shape}  min {minimum: .3f}  max {maximum: .3f}  mean {mean: .3f}  std {std:.3f}"


def _validate_lengths(corpora: Iterable[TokenizedCorpus]) -> list[TokenizedCorpus]:
    """Check the length of every document before any is processed."""
    corpora = list(corpora)
    for row, length in enumerate(length for corpus in corpora for length in corpus.lengths.tolist()):
        if length > MAX_TOKENS:
            raise InputError(
                f"row {row} (counting from 0) has {length:,} tokens, more than the limit of {MAX_TOKENS:,} "
                "for explain and trace: pass an excerpt of it"
            )
    return corpora
