"""Values for the settings that are None. A None here is computed from the data, by the functions below."""

import math
from typing import Any

LARGE_CORPUS_TOKENS = 500_000

# Part of every preset. Disabled only when a checkpoint of an older version is resumed.
LEAK_PROTECTION = {"near_copies": True, "private_numbers": True}

# The basic GGNN. It is the baseline for comparisons, so its values must not change.
PASSAGE: dict[str, Any] = {
    "edges": ("sequential", "passage"),
    "hidden_channels": 128,
    "num_steps": 3,
    "readout": "passage",
    "attention_heads": None,
    "dropout": 0.5,
    "input_dropout": 0.0,
    "state_dropout": 0.0,
    "sweep": (),
    "initial_gains": {},
    "update_bias": 0.0,
    "freeze_embeddings": False,
    "vector_context": "documents",
    "fill_vectors": False,
    "word_statistics": False,
    "pair_statistics": False,
    "refit_statistics": False,
    "positions": False,
    "lexical": False,
    "optimizer": "adam",
    "lr": 1e-3,
    "warmup": 0.0,
    "weight_decay": 0.0,
    "label_smoothing": 0.0,
    "batch_size": 32,
    "epochs": 30,
    "patience": 4,
    **LEAK_PROTECTION,
}

CORPUS_VECTORS = {
    "vector_context": "neighbours",  # Document contexts let the network memorize training documents.
    "fill_vectors": True,
}

SHORT_SCHEDULE: dict[str, Any] = {
    "optimizer": "muon",  # Over a point more accurate than Adam in so few steps.
    "lr": 5e-3,
    "warmup": 0.05,
    "weight_decay": 0.05,
    "label_smoothing": 0.05,
    "batch_size": None,
    "epochs": None,
    "patience": 0,  # The learning rate decays to 0, and epoch selection on a small validation set is noisy.
    **LEAK_PROTECTION,
}

DEFAULT: dict[str, Any] = {
    "edges": ("sequential",),  # With a sweep, passage edges add no accuracy.
    "hidden_channels": 64,
    "num_steps": None,
    "dropout": 0.3,
    "readout": "sharp_attention",  # Mean pooling dilutes the few informative tokens of a long text.
    "attention_heads": None,
    "input_dropout": 0.35,
    "state_dropout": 0.0,
    "sweep": ("sequential",),  # Direction-aware, with a learned receptive field.
    "initial_gains": {"passage": 0.2},  # Favor local context early in training.
    "update_bias": 1.0,  # Initially, a step mostly preserves the node state.
    "freeze_embeddings": True,  # Trainable embeddings memorise the training set.
    "word_statistics": True,  # Class associations of rare words, which word vectors lack.
    "pair_statistics": True,  # The same for bigrams, which helps most on long texts.
    "refit_statistics": True,
    "positions": True,  # Titles and first sentences are the most informative.
    "lexical": True,  # A linear model makes different errors, so the ensemble beats both components.
    **CORPUS_VECTORS,
    **SHORT_SCHEDULE,
    "weight_decay": 0.2,  # As effective as state_dropout, at no computational cost.
}

# For text pairs, this edge type is added to the preset's.
TEXT_PAIR_EDGE_TYPE = "shared_word"
# A pair's label depends on the relation of its texts, and features of one text alone cause overfitting.
TEXT_PAIRS: dict[str, Any] = {"word_statistics": False, "positions": False}

# Half the multiplications of `DEFAULT`, for the corpora that `allows_narrow_network` selects.
NARROW_CHANNELS = 48
NARROW_ATTENTION_HEADS = 16
NARROW_BATCH_SIZE = 16

GRAPH = {"default": DEFAULT, "passage": PASSAGE}

# Overrides of each graph preset for regression.
REGRESSION: dict[str, dict[str, Any]] = {
    "default": {"log_length": True, "label_smoothing": 0.0},
    "passage": {},
}

HAN: dict[str, Any] = {
    "hidden_channels": 50,  # As in the paper.
    "dropout": 0.3,
    **CORPUS_VECTORS,
    **SHORT_SCHEDULE,
}

# Overrides for fine-tuning an encoder.
FINE_TUNING: dict[str, Any] = {
    "encoder_lr": None,
    "epochs": None,
    "warmup": 0.1,  # Noisy early gradients from the new layers would degrade the pretrained weights.
}


def choose_num_steps(num_virtual_types: int, text_pairs: bool = False) -> int:
    """Return 1, or 2 if messages must pass through virtual nodes or between the texts of a pair."""
    return 2 if num_virtual_types > 1 or text_pairs else 1


def allows_narrow_network(num_tokens: int, num_classes: int) -> bool:
    """Return whether a narrow network is about as accurate and faster.

    With many classes it loses a point, and on little text it saves no time.
    """
    return num_tokens >= LARGE_CORPUS_TOKENS and num_classes <= 4


def choose_epochs(num_documents: int, num_tokens: int) -> int:
    """Return 6 epochs, more for a small corpus, and fewer if both token and document counts are large."""
    if num_documents < 160:
        return min(50, 960 // num_documents)  # About 240 updates.
    if num_tokens < LARGE_CORPUS_TOKENS:
        return 10
    # A long document still provides only one label, so train on about 9,000 examples regardless of length.
    return max(2, min(6, max(round(20e6 / num_tokens), math.ceil(9000 / num_documents))))


def choose_batch_size(num_documents: int, num_tokens: int, is_narrow: bool = False) -> int:
    """Return 32, or less if few or very long documents would give under 1,200 optimizer steps."""
    length_limit = 65_536 * num_documents // max(num_tokens, 1)
    step_limit = num_documents * choose_epochs(num_documents, num_tokens) // 1200
    if is_narrow:  # On such a corpus, more steps gain no accuracy, and each has a fixed cost.
        step_limit = max(step_limit, NARROW_BATCH_SIZE)
    return max(4, min(32, num_documents // 40, length_limit, step_limit))


def choose_fine_tuning_epochs(num_documents: int) -> int:
    """Return 3 epochs, as is usual for BERT, or more for up to a few hundred documents."""
    return max(3, min(20, 960 // num_documents))


def choose_fine_tuning_lr(encoder_channels: int) -> float:
    """Return 1e-4 up to MiniLM's hidden size, 2.5e-5 for BERT base, and 1.4e-5 for BERT large."""
    return 1e-4 * min(1, 384 / encoder_channels) ** 2
