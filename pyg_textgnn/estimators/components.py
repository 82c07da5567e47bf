"""The network and the dataset for a custom training loop, and their conversion to a fitted estimator."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from pyg_textgnn.estimators.graph_model import GraphModel
from pyg_textgnn.graph import TextGraphDataset, TextToGraph
from pyg_textgnn.labels.target import Target
from pyg_textgnn.nn import TextGNN
from pyg_textgnn.text import Record, TokenizedCorpus
from pyg_textgnn.utils.batching import run_inference
from pyg_textgnn.utils.device import choose_device
from pyg_textgnn.utils.errors import InputError, Option
from pyg_textgnn.utils.rng import isolate_rng

if TYPE_CHECKING:
    from pyg_textgnn.training.data import TrainingData

PROBE_ROW_COUNT = 4  # The outputs for this many training rows verify the copy of a network.


@dataclass(frozen=True)
class TrainingComponents:
    """The result of :meth:`GraphEstimator.build`, for a custom training loop.

    Attributes:
        network: The untrained network. `network(batch)` returns logits.
        dataset: The training graphs. `y` holds class indices, a 0/1 row per graph for multilabel data, or
            a row of standardized scores for regression.
        to_graph: Converts a new text to its graph.
        target: Computes the loss, and converts encoded labels back with `decode`.
    """

    network: TextGNN
    dataset: TextGraphDataset
    to_graph: TextToGraph
    target: Target
    _estimator: Any = field(repr=False)  # An unfitted copy of the estimator whose `build` was called.
    _model: GraphModel = field(repr=False)
    _create_data: Callable[..., "TrainingData"] = field(repr=False)  # Takes `validation_data`.

    @property
    def classes(self) -> np.ndarray:
        """The label of each column of the logits."""
        return getattr(self.target, "class_array", np.array(self.target.classes))

    def graphs(self, texts: Iterable[Record], labels: Any = None) -> TextGraphDataset:
        """Create a dataset for validation or prediction.

        Args:
            texts: Documents that were not passed to `build`.
            labels: Their labels, if any. A class that `build` did not see gets `y = -1`.

        Returns:
            One graph per text.
        """
        y = None if labels is None else self.target.cast_for_loss(self.target.encode_known(labels))
        return TextGraphDataset(texts, self.to_graph, y)

    def to_estimator(self, validation_data: tuple[Iterable[Record], Any] | None = None) -> Any:
        """Create a fitted estimator from a copy of `network`, with its current weights.

        The components are unchanged, so training can continue. The estimator has a linear component only if
        `lexical=True` was set explicitly. That component is fitted now, on the texts passed to `build`.

        Args:
            validation_data: `(texts, labels)` that the network was not trained on, to calibrate the
                predictions and tune the decision rule. Without it, the network's outputs are not calibrated.

        Returns:
            A new estimator of the class whose `build` was called. Its `history_` is empty.

        Raises:
            InputError: If the network's layers no longer match the settings, so that a saved model could not
                reproduce it, or if its outputs are not finite.
        """
        from pyg_textgnn.estimators.fitting import finalize_model
        from pyg_textgnn.training.ensemble import fit_linear_part

        estimator = copy.copy(self._estimator)
        with torch.inference_mode(False), self._model.translate_errors():
            data = self._create_data(validation_data=validation_data)
            if validation_data is not None:
                data.log_summary(self._model.get_mark_fields())
            model = self._copy_model(data.corpus.select(data.train[:PROBE_ROW_COUNT]))
            logits = np.zeros((0, len(self.target.classes)), np.float32)
            if len(data.validation):
                corpus = data.corpus.select(data.validation)
                logits = _compute_logits(model.network, model, corpus)
                model.check_finite(logits, corpus)
            model.settings.lexical = bool(estimator.lexical)
            finalize_model(model, data, logits, fit_linear_part(data) if estimator.lexical else None)
        estimator.model_ = model
        return estimator

    def _copy_model(self, probe: TokenizedCorpus) -> GraphModel:
        """Rebuild the network as `load` would, and verify that it gives the same outputs for `probe`."""
        model = copy.copy(self._model)
        del model.network
        model = copy.deepcopy(model)
        with isolate_rng(0):
            model.build_network(len(self.target.classes))
        mismatch = InputError(
            "the network's layers or hooks were changed after build, so a saved model could not reproduce "
            "its outputs: remove the hooks, and pass custom layers to the estimator as ",
            Option("conv"),
            " or ",
            Option("readout"),
        )
        network = getattr(self.network, "_orig_mod", self.network)  # Without `torch.compile`'s wrapper.
        try:
            model.network.eval().load_state_dict(network.state_dict())
        except RuntimeError as error:
            raise mismatch from error
        model.move_to_device(choose_device(self._estimator.device), torch.float32)
        logits = _compute_logits(model.network, model, probe)
        model.check_finite(logits, probe)
        modes = {module: module.training for module in network.modules()}
        try:
            expected = _compute_logits(network.eval(), self._model, probe)
        finally:
            for module, is_training in modes.items():
                module.training = is_training
        # The tolerance allows for another device or precision.
        if not np.allclose(logits, expected, atol=0.03 * np.abs(expected).max() + 1e-3):
            raise mismatch
        return model


def _compute_logits(network: TextGNN, model: GraphModel, corpus: TokenizedCorpus) -> np.ndarray:
    batches = model.make_batch_source(corpus)
    device = network.classify.weight.device
    return run_inference(network, batches, np.arange(len(batches.sizes)), device).cpu().numpy()
