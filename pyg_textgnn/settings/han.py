"""The settings of the hierarchical attention network."""

from dataclasses import dataclass
from typing import Any

from pyg_textgnn.settings import presets
from pyg_textgnn.settings.base import Settings
from pyg_textgnn.settings.constraints import LENGTH
from pyg_textgnn.settings.spec import define_setting


@dataclass(eq=False, repr=False)
class HANSettings(Settings):
    """The settings of :class:`HANClassifier`."""

    max_sentences: int | None = define_setting(LENGTH, "HAN: truncate each document to this many sentences.")
    max_sentence_tokens: int | None = define_setting(
        LENGTH, "HAN: truncate sentences to this many tokens, before long ones are split."
    )

    def get_preset_values(self) -> dict[str, Any]:
        derived = {
            "freeze_embeddings": self.vectors is not None,
            "input_dropout": presets.HAN["dropout"] if self.dropout is None else self.dropout,
        }
        return presets.HAN | derived | super().get_preset_values()
