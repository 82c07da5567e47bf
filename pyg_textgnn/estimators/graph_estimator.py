"""The base class of the estimators that use the graph network."""

import copy
from collections.abc import Iterable, Iterator, KeysView, ValuesView
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np
import torch

from pyg_textgnn.estimators.base import TextEstimator
from pyg_textgnn.estimators.components import TrainingComponents
from pyg_textgnn.estimators.graph_model import GraphModel
from pyg_textgnn.graph import TextToGraph
from pyg_textgnn.nn import TypedGGNNConv
from pyg_textgnn.settings import GraphSettings
from pyg_textgnn.text import Record
from pyg_textgnn.text.records import as_records
from pyg_textgnn.utils.batching import split_by_node_budget
from pyg_textgnn.utils.device import choose_device, get_node_budget
from pyg_textgnn.utils.errors import InputError


class GraphEstimator(GraphSettings, TextEstimator):
    """The task-independent methods of the estimators that use :class:`TextGNN`."""

    model_class = GraphModel
    components_class: ClassVar[type[TrainingComponents]] = TrainingComponents

    @property
    def to_graph_(self) -> TextToGraph:
        """The fitted converter from a text to the network's input graph."""
        return cast(GraphModel, self._get_model()).to_graph

    def build(
        self, texts: Iterable[Record], labels: Any, groups: Iterable[Any] | None = None
    ) -> TrainingComponents:
        """Create the untrained network and its dataset, without changing the estimator.

        There is no validation split, linear model or calibration. Networks that differ only in
        `random_state` can share one dataset.

        Args:
            texts: The training documents, as for `fit`. The dataset preserves their order.
            labels: Their labels, as for `fit`.
            groups: A group id per text. A text's target encodings exclude its whole group.

        Returns:
            The network, the dataset, the graph converter and the label encoding. After training, their
            `to_estimator` returns a fitted estimator.
        """
        from pyg_textgnn.estimators.fitting import create_training_model

        records = as_records(texts)
        model = cast(GraphModel, create_training_model(self, records, validation_fraction=0))
        cache = None if self.cache is None else Path(self.cache).expanduser()
        # Seed-dependent folds would leak each graph's label to a network that was built with another seed.
        fixed_seed_settings = replace(model.settings, random_state=0)
        # Copies, because `to_estimator` reads them again.
        inputs: dict[str, Any] = {"texts": records} | {
            name: list(values) if isinstance(values, Iterator | KeysView | ValuesView) else copy.copy(values)
            for name, values in (("labels", labels), ("groups", groups))
        }
        estimator: Any = object.__new__(type(self))  # `copy` would serialize a fitted model.
        vars(estimator).update((name, value) for name, value in vars(self).items() if name != "model_")
        options: dict[str, Any] = {
            "sample_weight": None,
            "model": model,
            "cache": cache,
            "settings": fixed_seed_settings,
        }
        create_data = partial(estimator._create_training_data, **inputs, **options)
        data = create_data(validation_data=None)
        training = model.fit_features(data, choose_device(self.device), torch.float32)
        dataset = model.make_dataset(training.corpus, data.target.cast_for_loss(data.y), training.folds)
        components = model.network, dataset, model.to_graph, data.target
        return self.components_class(*components, estimator, model, create_data)

    def edge_shares(self, texts: Iterable[Record]) -> dict[str, float]:
        """Measure how much each edge type contributes to message passing.

        Args:
            texts: The documents, as for `fit`.

        Returns:
            Each edge type's fraction of the message norms, summed over all nodes and steps.

        Raises:
            InputError: If the network has no :class:`TypedGGNNConv` layer.
        """
        device, _ = self._prepare_inference()
        if not any(isinstance(conv, TypedGGNNConv) for conv in self.network_.convs):
            raise InputError("edge_shares requires at least one step of TypedGGNNConv")
        norms = np.zeros(self.to_graph_.num_edge_types)
        for source in map(self.model_.make_batch_source, self._iter_tokenized_chunks(texts)):
            for rows in split_by_node_budget(
                np.arange(len(source.sizes)), source.sizes, get_node_budget(device)
            ):
                norms += self.network_.message_norms(source.collate(rows)).sum(dim=0).cpu().numpy()
        return dict(zip(self.to_graph_.edge_type_names, (norms / (norms.sum() or 1)).tolist(), strict=True))
