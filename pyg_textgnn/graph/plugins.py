"""The plugin mechanism of edge types and node features: base class, registry, serialization and input."""

import copy
import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from pyg_textgnn.text import Document, TokenizedCorpus, Vocabulary
from pyg_textgnn.utils.errors import InputError
from pyg_textgnn.utils.hashing import compute_fingerprint, get_code_key

Arrays = dict[str, np.ndarray]
Plugin = TypeVar("Plugin", bound="DocumentPlugin")

_COLLECTION_TYPES = {cls.__name__: cls for cls in (list, tuple, set, frozenset)}
_MAPPING_TYPES = {cls.__name__: cls for cls in (dict, Counter)}
_DEFAULT_FACTORIES = {cls.__name__: cls for cls in (int, float, list, set, dict, Counter)}


def to_snake_case(name: str) -> str:
    """Convert a class name to snake case."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


class DocumentPlugin:
    """A named, serializable function of a document that can be fitted on the training documents.

    Attributes:
        name: The name in settings and saved models. Defaults to the class name in snake case.
        names: The names of the plugin's outputs, if they differ from `name`.
        cache_key: A version string to change whenever the results change. None disables caching.
    """

    plugin_kind: ClassVar[str]  # The term for this kind of plugin in error messages.
    declared_attributes: ClassVar[tuple[str, ...]]  # Set on a function plugin by its registration.

    name: str
    names: Sequence[str] = ()
    cache_key: str | None = None

    def __init_subclass__(cls) -> None:
        # With an inherited name, a saved subclass would be loaded as its parent class.
        if "name" not in vars(cls):
            cls.name = to_snake_case(cls.__name__)

    def __call__(self, document: Document) -> Any:
        raise NotImplementedError

    def fit(self, documents: Sequence[Document]) -> object:
        """Fit the plugin. The method is called on a copy of the instance, and its result is ignored.

        Args:
            documents: The training documents, with `ids` set.
        """
        return self

    def state(self) -> dict[str, Any]:
        """Return the attributes to save: numbers, strings, arrays, and containers of them."""
        return dict(vars(self))

    def load_state(self, state: dict[str, Any]) -> None:
        """Restore the attributes from the result of :meth:`state`."""
        vars(self).update(state)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


class FunctionPlugin(DocumentPlugin):
    """A plugin that calls `function(document, *arguments)`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = _get_function_name(function)
        self.arguments: Sequence[Any] = ()

    def __call__(self, document: Document) -> Any:
        return self.function(document, *self.arguments)

    def state(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in (*self.declared_attributes, "arguments")}


def _get_function_name(function: Callable[..., Any]) -> str:
    if isinstance(function, partial):
        return f"partial_{_get_function_name(function.func)}"
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def is_built_in(plugin: DocumentPlugin | type[DocumentPlugin]) -> bool:
    """Return whether the code of `plugin` is part of this package."""
    return plugin.__module__.startswith("pyg_textgnn.") and not isinstance(plugin, FunctionPlugin)


def is_overridden(plugin: DocumentPlugin, method_name: str, base_class: type = DocumentPlugin) -> bool:
    """Return whether `plugin` replaces the method `method_name` of `base_class`."""
    return getattr(type(plugin), method_name) is not getattr(base_class, method_name, None)


def get_type_names(plugin: DocumentPlugin) -> list[str]:
    """Return the names of the outputs of `plugin`."""
    return list(plugin.names or [plugin.name])


class EncodedDocuments(Sequence[Document]):
    """A lazy sequence of the documents of `corpus`, with `ids` looked up in `vocabulary`.

    Attributes:
        private: Whether a fitted plugin must drop word pairs that occur in only one duplicate group.
        vocabulary_ids: The vocabulary id of each entry of `corpus.words`.
    """

    def __init__(self, corpus: TokenizedCorpus, vocabulary: Vocabulary, private: bool = False) -> None:
        self.corpus = corpus
        self.private = private
        self.vocabulary_ids = vocabulary.lookup_ids(corpus.words)

    def __len__(self) -> int:
        return len(self.corpus)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        document = self.corpus.get_document(index)
        start = self.corpus.starts[index]
        document.ids = self.vocabulary_ids[self.corpus.word_ids[start : start + len(document)]]
        return document

    def __iter__(self) -> Iterator[Document]:
        # The inherited iterator would treat an IndexError in user code as the end of the sequence.
        return map(self.__getitem__, range(len(self)))

    @contextmanager
    def annotate_errors(self, plugin: DocumentPlugin, index: int) -> Iterator[None]:
        """Prefix an `InputError` with the name of `plugin` and the input row of document `index`."""
        try:
            yield
        except InputError as error:
            location = (
                f"{plugin.plugin_kind.capitalize()} {plugin.name!r}, row {self.corpus.get_row_number(index)}"
            )
            raise InputError(f"{location} (counting from 0): ", *error.args) from None

    @cached_property
    def fingerprint(self) -> str | None:
        """A digest of the corpus and the vocabulary ids."""
        return compute_fingerprint(self.corpus.fingerprint, self.vocabulary_ids.tobytes())


class Registry(dict[str, Any], Generic[Plugin]):
    """A mapping from names to the prototypes of one kind of plugin: classes, or instances to copy.

    Args:
        base_class: The base class of the plugins.
        wrap_function: Converts a function to a plugin.
        setting: The estimator setting that lists these plugins.
    """

    def __init__(
        self, base_class: type[Plugin], wrap_function: Callable[[Any], Plugin], setting: str
    ) -> None:
        super().__init__()
        self.base_class = base_class
        self.wrap_function = wrap_function
        self.setting = setting

    def register_plugin(self, name: Any, **attributes: Any) -> Any:
        """Implement both `@register` and `@register(name, ...)`. `attributes` are set on the prototype."""
        if name is None or isinstance(name, str):
            return partial(self._add_prototype, name, attributes)
        return self._add_prototype(None, attributes, name)

    def create_plugin(self, spec: Any) -> Plugin:
        """Create the plugin that `spec` describes. It shares no state with `spec`."""
        return _instantiate_prototype(self.find_prototype(spec), parse_arguments(spec))

    def load_plugin(self, saved: Mapping[str, Any], arrays: Arrays, supplied_specs: Sequence[Any]) -> Plugin:
        """Restore the result of `save_plugin`, with code from `supplied_specs` or else from the registry."""
        name = saved["name"]
        description = f"{self.base_class.plugin_kind} {name!r}"
        for prototypes in (map(self.find_prototype, supplied_specs), self.values()):
            if matches := [p for p in prototypes if p.name == name and is_built_in(p) == saved["built_in"]]:
                break
        else:
            raise InputError(
                f"The model uses the {description}, which is not registered: import the module that "
                f"registers it, pass it to load(folder, {self.setting}=[...]), or add --plugin file.py "
                "on the command line."
            )
        # Instances of one class differ by their `names`.
        prototype = max(
            matches, key=lambda p: not isinstance(p, type) and get_type_names(p) == saved["names"]
        )
        if isinstance(prototype, type) and saved["arguments"] is None:
            if saved["left_out"]:
                raise InputError(
                    f"The model does not store the attribute {saved['left_out'][0]!r} of its {description}: "
                    f"pass an instance, as in load(folder, {self.setting}=[{prototype.__name__}(...)])."
                )
            plugin: Any = object.__new__(prototype)  # As in unpickling, the state replaces __init__.
        else:
            takes_arguments = isinstance(prototype, type | FunctionPlugin)
            plugin = _instantiate_prototype(prototype, saved["arguments"] if takes_arguments else None)
        plugin.load_state({key: _decode_value(value, arrays) for key, value in saved["state"].items()})
        return plugin

    def find_prototype(self, spec: Any) -> Any:
        """Return the class that `spec` names, or the instance to copy."""
        plugin_kind = self.base_class.plugin_kind
        if isinstance(spec, str):
            name = spec.partition(":")[0]
            if name not in self:
                raise InputError(
                    f"There is no {plugin_kind} {name!r}. Choose from {', '.join(sorted(self))}. For a "
                    "custom one, import the module that registers it, or add --plugin file.py on the "
                    "command line."
                )
            return self[name]
        if issubclass(spec if isinstance(spec, type) else type(spec), self.base_class):
            return spec
        if isinstance(spec, type | DocumentPlugin) or not callable(spec):
            raise InputError(
                f"{spec!r} is not a valid {plugin_kind}: pass a name, a function, or a subclass of "
                f"{self.base_class.__name__}."
            )
        matches = (p for p in self.values() if isinstance(p, FunctionPlugin) and p.function is spec)
        return next(matches, None) or self.wrap_function(spec)

    def _add_prototype(self, name: str | None, attributes: Mapping[str, Any], spec: Any) -> Any:
        prototype = self.find_prototype(spec)
        name = prototype.name if name is None else name
        if not re.fullmatch(r"[\w.-]+", name):
            raise InputError(f"name must contain only letters, digits, '_', '.' and '-', not {name!r}.")
        if name in self and is_built_in(self[name]):
            raise InputError(f"The {prototype.plugin_kind} {name!r} is built in: register another name.")
        if isinstance(prototype, DocumentPlugin):
            prototype = copy.copy(prototype)
        elif name != prototype.name and prototype in self.values():
            raise InputError(
                f"{prototype.__name__} is already registered as {prototype.name!r}: register a subclass."
            )
        for attribute, value in {**attributes, "name": name}.items():
            if value:
                setattr(prototype, attribute, value)
        self[name] = prototype
        return spec


def normalize_specs(specs: Any) -> list[Any]:
    """Convert one plugin spec, an iterable of specs, or comma-separated names to a list of specs."""
    if isinstance(specs, str):
        return [name.strip() for name in specs.split(",") if name.strip()]
    return list(specs) if isinstance(specs, Iterable) else [specs]


def parse_arguments(spec: Any) -> list[Any] | None:
    """Return the arguments of a spec such as `window:3`, or None if they are unknown, as for an instance."""
    if isinstance(spec, DocumentPlugin):
        return list(spec.arguments) if isinstance(spec, FunctionPlugin) else None
    return list(map(_parse_argument, spec.split(":")[1:])) if isinstance(spec, str) else []


def _parse_argument(text: str) -> int | float | str:
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return text


def _instantiate_prototype(prototype: Any, arguments: Sequence[Any] | None) -> Any:
    description = f"{prototype.plugin_kind} {prototype.name!r}"
    if isinstance(prototype, FunctionPlugin):
        prototype = copy.copy(prototype)
        prototype.arguments = arguments or prototype.arguments
        function, arguments = prototype.function, ["document", *prototype.arguments]
    elif isinstance(prototype, type):
        function = prototype
    elif arguments:
        raise InputError(f"The {description} takes no arguments.")
    else:
        return copy.deepcopy(prototype)
    try:
        inspect.signature(function).bind(*arguments or ())
    except TypeError as error:
        raise InputError(
            f"Wrong arguments for the {description} ({error}): "
            f"each argument follows the name after a colon, as in {prototype.name}:first."
        ) from None
    return prototype(*arguments or ()) if isinstance(prototype, type) else prototype


def save_plugin(plugin: DocumentPlugin, arguments: list[Any] | None, arrays: Arrays) -> dict[str, Any]:
    """Serialize `plugin` and its constructor `arguments` as JSON, and add its arrays to `arrays`."""
    attributes = plugin.state()
    state = {}
    for key, value in attributes.items():
        try:
            state[key] = _encode_value(value, arrays)
        except TypeError:
            # The constructor can recreate an object such as a parser, but not the result of `fit`.
            if is_overridden(plugin, "fit") or is_overridden(plugin, "state"):
                raise InputError(
                    f"The {plugin.plugin_kind} {plugin.name!r} cannot be saved because of its attribute "
                    f"{key!r} ({type(value).__name__}): define state() and load_state() methods that use "
                    "numbers, strings, arrays and containers of them."
                ) from None
    return {
        "name": plugin.name,
        "names": get_type_names(plugin),
        "built_in": is_built_in(plugin),
        "arguments": arguments,
        "state": state,
        "left_out": [key for key in attributes if key not in state]
        + sorted(vars(plugin).keys() - attributes),
    }


def compute_plugin_key(plugin: DocumentPlugin) -> str | None:
    """Return a digest of the code version and state of `plugin`, or None if it needs a `cache_key`."""
    code_key = plugin.name if is_built_in(plugin) else get_code_key(plugin)
    if code_key is None and isinstance(plugin, FunctionPlugin):
        code_key = get_code_key(plugin.function)
    arrays: Arrays = {}
    return code_key and compute_fingerprint(code_key, save_plugin(plugin, None, arrays), arrays)


def _encode_value(value: Any, arrays: Arrays) -> Any:
    """Encode a scalar as itself and a container as `[type name, ...]`. Raise TypeError for other objects."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    value_type = type(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        arrays[key := f"array_{len(arrays)}"] = value.copy()
        return ["array", key]
    if isinstance(value, np.ndarray) and value.dtype.kind == "U":
        return ["strings", value.tolist()]
    if isinstance(value, re.Pattern):
        return ["pattern", _encode_value(value.pattern, arrays), value.flags]
    if value_type in _COLLECTION_TYPES.values():
        items = sorted(value, key=repr) if value_type in (set, frozenset) else value
        return [value_type.__name__, [_encode_value(item, arrays) for item in items]]
    if value_type in _MAPPING_TYPES.values():
        return [
            value_type.__name__,
            [[_encode_value(part, arrays) for part in item] for item in value.items()],
        ]
    if value_type is defaultdict and value.default_factory in _DEFAULT_FACTORIES.values():
        return ["defaultdict", value.default_factory.__name__, _encode_value(dict(value), arrays)]
    raise TypeError(value_type)


def _decode_value(value: Any, arrays: Arrays) -> Any:
    if not isinstance(value, list):
        return value
    type_name, content, *rest = value
    if type_name == "array":
        return np.array(arrays[content])
    if type_name == "strings":
        return np.array(content, dtype=str)
    if type_name == "pattern":
        return re.compile(content, *rest)
    if type_name == "defaultdict":
        return defaultdict(_DEFAULT_FACTORIES[content], _decode_value(rest[0], arrays))
    if type_name in _MAPPING_TYPES:
        return _MAPPING_TYPES[type_name](
            {_decode_value(key, arrays): _decode_value(item, arrays) for key, item in content}
        )
    return _COLLECTION_TYPES[type_name](_decode_value(item, arrays) for item in content)
