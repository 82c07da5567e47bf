"""Loading of Hugging Face transformers and static embedding models. Remote code is never executed."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from pyg_textgnn.pretrained.subwords import FastSubwordTokenizer, SlowSubwordTokenizer, SubwordTokenizer
from pyg_textgnn.utils.errors import InputError, Option, import_extra
from pyg_textgnn.utils.rng import isolate_rng

LayerCount = int | Literal["auto"] | None

# `name` or `owner/name`. Models have dots before digits (`v1.5`); a dot before a letter starts a file suffix.
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w([\w-]|\.\d)*", re.ASCII)
# The subdirectory and tensor name of the embedding in model2vec and static sentence-transformers models.
_STATIC_LAYOUTS = [("", "embeddings"), ("", "embedding.weight"), ("0_StaticEmbedding/", "embedding.weight")]


class PretrainedModel:
    """A frozen float32 Hugging Face model with its tokenizer.

    Args:
        name: A model name on the hub, or a local directory.
        revision: The hub branch, tag or commit hash.
        layers: How many layers to load, counted from the input. `None` loads all. `"auto"` loads two thirds
            of a model with 12 or more layers, and otherwise all.

    Attributes:
        full_model: The loaded model, including any decoder or head.
        model: The submodule of `full_model` that encodes text.
        tokenizer: The `transformers` tokenizer.
        subword_tokenizer: Its adapter, which also returns offsets.
        is_truncated: Whether `layers` removed any layers.

    Raises:
        InputError: If the model cannot be loaded or is incomplete, or if `layers` is out of range.
    """

    def __init__(self, name: str | Path, revision: str | None = None, layers: LayerCount = None) -> None:
        self._source = source = resolve_model_name(name, revision)
        self._revision = revision
        options = {"revision": revision, "trust_remote_code": False}
        with _import_quiet_transformers() as transformers, isolate_rng(0):
            try:
                config = transformers.AutoConfig.from_pretrained(source, **options)
                self.is_truncated = _truncate_layers(config, layers)
                model, loading_info = _get_model_class(transformers, config).from_pretrained(
                    source,
                    config=config,
                    use_kernels=False,  # Otherwise transformers may download and execute compiled layers.
                    dtype=torch.float32,
                    output_loading_info=True,
                    **options,
                )
                self.tokenizer = tokenizer = transformers.AutoTokenizer.from_pretrained(source, **options)
            except Exception as error:  # The hub, JSON, safetensors and tokenizers share no base class.
                raise _make_loading_error(source, revision, error) from error

        # transformers substitutes random weights and an empty vocabulary for missing files.
        missing_keys = sorted(key for key in loading_info["missing_keys"] if not key.startswith("pooler."))
        if missing_keys or len(tokenizer) <= len(tokenizer.all_special_ids):
            missing = f"the weights {missing_keys[0]}" if missing_keys else "its tokenizer files"
            raise InputError(f"The model {name} lacks {missing}: pass a complete model")
        if getattr(model, "pooler", None) is not None:
            model.pooler = None  # Unused, and often randomly initialized.
        for weight in model.eval().requires_grad_(False).parameters():
            weight.data = weight.data.clone()  # The memory-mapped file may be replaced or deleted.

        self.full_model = self.model = model
        if model.config.is_encoder_decoder:
            self.model = model.get_encoder()
        elif model.config.model_type == "dpr":
            self.model = next(module for module in model.modules() if type(module) is transformers.BertModel)
        self.subword_tokenizer: SubwordTokenizer = (
            FastSubwordTokenizer(tokenizer.backend_tokenizer)
            if tokenizer.is_fast
            else SlowSubwordTokenizer(tokenizer)
        )

    def apply_trained_length(self) -> None:
        """Lower the tokenizer's maximum length to the `max_seq_length` of a sentence-transformers model."""
        with suppress(OSError, ValueError, KeyError, TypeError):  # Other models have no such file or key.
            path = _get_model_file(self._source, self._revision, "sentence_bert_config.json")
            length = json.loads(Path(path).read_bytes())["max_seq_length"]
            self.tokenizer.model_max_length = min(self.tokenizer.model_max_length, length)

    def get_max_length(self) -> int:
        """Return the maximum input length in subwords, including special tokens."""
        positions = getattr(self.full_model.config, "max_position_embeddings", -1)
        if positions < 0:  # Relative positions, as in XLNet and T5.
            return int(self.tokenizer.model_max_length)
        for name, module in self.model.named_modules():
            # In the RoBERTa family, position ids start after the padding index.
            if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
                positions -= module.padding_idx + 1
        return int(min(positions, self.tokenizer.model_max_length))

    def save(self, directory: str | Path) -> None:
        """Write the model and the tokenizer to `directory`, in the format of `transformers`."""
        with _import_quiet_transformers():
            self.full_model.save_pretrained(directory)
            self.tokenizer.save_pretrained(directory, save_jinja_files=False)


def resolve_model_name(name: str | Path, revision: str | None = None) -> str:
    """Return the argument for `from_pretrained`. A `name` that resembles a path is never sent to the hub.

    Raises:
        InputError: If `name` is neither a directory nor a hub name, or is a local path with a `revision`.
    """
    path = Path(name).expanduser()
    if revision is not None and path.exists():
        raise InputError(Option("encoder_revision"), f" applies to a hub model, but {name} is a local path")
    if path.is_dir():
        return str(path)
    if isinstance(name, str) and _HUB_NAME.fullmatch(name) and not Path(path.parts[0]).exists():
        return name
    if path.exists():
        raise InputError(f"{name} is a file: pass the name or directory of a Hugging Face model")
    raise InputError(f"Cannot open {name}: no such file or directory; check the path")


def load_subword_embeddings(name: str | Path, revision: str | None) -> tuple[SubwordTokenizer, np.ndarray]:
    """Return the tokenizer and the `[num_subwords, channels]` embedding of a static or transformer model."""
    source = resolve_model_name(name, revision)
    layout = _find_static_layout(source, revision)
    if layout is None:
        pretrained = PretrainedModel(name, revision)
        return pretrained.subword_tokenizer, pretrained.model.get_input_embeddings().weight.numpy()

    subdirectory, tensor_name = layout
    tokenizers = _import_dependency("tokenizers")
    try:
        backend = tokenizers.Tokenizer.from_file(
            _get_model_file(source, revision, f"{subdirectory}tokenizer.json")
        )
    except Exception as error:  # tokenizers raises no narrower class.
        raise InputError(f"Cannot read the tokenizer.json of {source}: {error}") from error
    tensors = load_file(_get_model_file(source, revision, f"{subdirectory}model.safetensors"))
    table = tensors[tensor_name].float()
    if not tensors[tensor_name].is_floating_point():
        table /= 127  # model2vec quantizes to int8 with one global scale, which it does not store.
    if "mapping" in tensors:  # Vocabulary quantization: similar subwords share a row.
        table = table[tensors["mapping"].long()]
    if "weights" in tensors:
        table *= tensors["weights"][:, None]
    return FastSubwordTokenizer(backend), table.numpy()


def _find_static_layout(source: str, revision: str | None) -> tuple[str, str] | None:
    """Return the entry of `_STATIC_LAYOUTS` that `source` matches, if any."""
    for subdirectory, tensor_name in _STATIC_LAYOUTS:
        # Loading `source` as a transformer reports these errors.
        with suppress(OSError, ValueError, SafetensorError):
            path = _get_model_file(source, revision, f"{subdirectory}model.safetensors")
            if tensor_name in safe_open(path, "numpy").keys():  # noqa: SIM118
                return subdirectory, tensor_name
    return None


def _get_model_file(source: str, revision: str | None, filename: str) -> str:
    if Path(source).is_dir():
        return str(Path(source, filename))
    return _import_dependency("huggingface_hub").hf_hub_download(source, filename, revision=revision)


def _truncate_layers(config: Any, layers: LayerCount) -> bool:
    """Reduce `config` to its first `layers` layers, and return whether that removed any."""
    is_fixed = isinstance(getattr(type(config), "num_hidden_layers", None), property)  # As in Funnel.
    total = 0 if is_fixed else getattr(config, "num_hidden_layers", 0)
    if layers is None or layers == "auto":
        layers = 2 * total // 3 if layers and total >= 12 else total
    elif not 1 <= layers <= total:
        constraint = f"must be from 1 to {total}, not {layers}," if total else "is not supported"
        raise InputError(Option("encoder_layers"), f" {constraint} for the model {config.name_or_path}")
    if layers == total:
        return False
    for key, value in list(vars(config).items()):
        if isinstance(value, list) and len(value) == total:  # One entry per layer, such as `layer_types`.
            setattr(config, key, value[:layers])
    config.num_hidden_layers = layers
    return True


def _get_model_class(transformers: Any, config: Any) -> Any:
    """Return `AutoModel`, except for encoder-only and DPR checkpoints, whose weights it does not match."""
    architecture = (config.architectures or [""])[0]
    if architecture.endswith("EncoderModel") or architecture.startswith("DPR"):
        return getattr(transformers, architecture, transformers.AutoModel)
    return transformers.AutoModel


def _make_loading_error(source: str, revision: str | None, error: Exception) -> InputError:
    """Translate the `error` from loading `source` into an `InputError` that names the cause."""
    if isinstance(error, InputError):
        return InputError(*error.args)
    reason = " ".join(str(error).strip().partition("\n\n")[0].split())
    if isinstance(error, ImportError):
        return InputError(f"The model {source} needs a package that is not installed: {reason}")
    if _find_static_layout(source, revision):
        return InputError(f"{source} has static embeddings and no encoder: pass it as ", Option("vectors"))
    if Path(source).is_dir() and not Path(source, "config.json").is_file():
        return InputError(f"{source} has no config.json, so it is not a Hugging Face model: check the path")
    return InputError(f"Cannot open {source} as a Hugging Face model: {reason}")


def _import_dependency(module: str) -> Any:
    return import_extra(module, "transformers", "A Hugging Face model")


@contextmanager
def _import_quiet_transformers() -> Iterator[Any]:
    """Yield `transformers`, with its load report and its progress bars for local files disabled."""
    transformers = _import_dependency("transformers")
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **{**options, "disable": True}))
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
