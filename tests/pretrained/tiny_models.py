"""Random Hugging Face models, so that tests need no download."""

from string import ascii_lowercase

import torch

CHANNELS = 16
POSITIONS = 24
PIECES = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
    *("the", "cat", "bank", "soup", "chip", ".", ","),
    *ascii_lowercase,
    *(f"##{letter}" for letter in ascii_lowercase),
]


def tiny_model(directory, architecture="BertModel", fast=True, layers=2):
    """Write a model of two layers. Words outside `PIECES` have a subword for each letter."""
    import transformers

    kind = getattr(transformers, architecture)
    if architecture.startswith("T5"):
        sizes = {"d_model": CHANNELS, "d_kv": 8, "d_ff": 16, "num_layers": layers, "num_heads": 2}
    elif architecture.startswith("XLNet"):
        sizes = {"d_model": CHANNELS, "d_inner": 16, "n_layer": layers, "n_head": 2}
    else:
        sizes = {"hidden_size": CHANNELS, "intermediate_size": 16, "max_position_embeddings": POSITIONS}
        sizes |= {"num_hidden_layers": layers, "num_attention_heads": 2, "initializer_range": 0.2}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        kind(kind.config_class(vocab_size=len(PIECES), pad_token_id=0, **sizes)).save_pretrained(directory)

    if fast:
        tokenizer = transformers.BertTokenizer({subword: i for i, subword in enumerate(PIECES)})
    else:
        (directory / "vocab.txt").write_text("\n".join(PIECES))
        tokenizer = transformers.BertJapaneseTokenizer(directory / "vocab.txt", do_lower_case=True)
    tokenizer.save_pretrained(directory)
    return directory
