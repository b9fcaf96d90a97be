"""Records one step of a Transformers model, for any batch and lengths, with a cache that only takes notes.

The graph makes requests to the real cache. Where the model hands the cached keys and values straight to
`scaled_dot_product_attention`, the cache attends. Any other use reads them, and is compiled with the rest.
"""

import enum
import inspect
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)
from transformers.modeling_outputs import BaseModelOutput

from wick import _torch_private as private
from wick._compile import fakes, nodes
from wick._compile.recording import require
from wick._export.programs import Stored
from wick._generate import planes
from wick._generate.tracing import Tracer

aten = torch.ops.aten

NO_LIMIT = 2**31
# Where the model allows it, the ids and the mask are padded to a multiple of this, so that the program which
# makes the model's masks serves that many steps.
_KEY_MULTIPLE = 128
_EXAMPLE_SIZES = {"rows": 3, "keys": 13, "queries": 7, "kept": 5, "encoded": 11, "masked": 17, "group": 19}


class Request(enum.IntEnum):
    """As wk_cache_request."""

    APPEND, READ, ATTEND = range(3)


def cache_request(request: Request, layer: int, setting: float, *arrays: Tensor) -> None:
    """The target of such nodes."""


def grouped_product(rows: Tensor, weights: Tensor, ends: Tensor) -> None:
    """The target of the nodes that multiply each group of rows by its own expert's weight."""


class Form(NamedTuple):
    """What a recording depends on, beside the model."""

    cache_dtype: torch.dtype | None = None
    # Of an encoder-decoder: the dtype and width of the encoder's result, and the size that names the length
    # of its mask, if it has one.
    encoded: tuple[torch.dtype, int] | None = None
    encoder_mask: str | None = None
    has_decoder_mask: bool = True


class Recording(NamedTuple):
    graph: Graph
    inputs: list[Node]  # as docs/internals/format.md lists a step's, less the cache
    context: list[Node]
    weights: dict[Node, Stored]
    logits: Node
    layer_count: int
    key_multiple: int
    most_keys: int
    group_rows: torch.SymInt  # a size that nothing else has


class _Layer(DynamicLayer):  # type: ignore[misc]
    """Shows the model all `length` keys, of which its masks hide those beyond a window."""

    is_initialized: bool

    def __init__(self, recorder: "_Recorder", number: int, window: int, past: Any, length: Tensor) -> None:
        super().__init__()
        self._recorder, self._number, self._seen, self._length = recorder, number, past, length
        self.is_sliding, self.sliding_window = bool(window), window

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        require(not self.is_initialized, "one update of each layer of the cache in a step")
        require(keys.dim() == values.dim() == 4, "keys and values with four dimensions")
        require(keys.shape[:3] == values.shape[:3] and keys.dtype != torch.float64, "a value for each key")
        recorder, length = self._recorder, self._length
        new = planes.split(keys, values, recorder.form.cache_dtype)
        recorder.request(Request.APPEND, self._number, self.sliding_window, new, ())
        held = [
            recorder.request(
                Request.READ, self._number, index, [length], (*length.shape[:2], *each.shape[2:]), each.dtype
            )
            for index, each in enumerate(new)
        ]
        self.keys, self.values = planes.join(held, keys.dtype)
        recorder.layers[recorder.tracer.node(self.keys), recorder.tracer.node(self.values)] = self._number
        self._seen, self.is_initialized = self._seen + keys.shape[2], True
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self._seen

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._length.shape[1], 0


def _without_repeats(node: Node) -> Node:
    """Undoes x[:, :, None].expand(...).reshape(...), which repeats each head for grouped queries."""

    def is_copy(each: Node) -> bool:
        if each.target is aten.slice.Tensor:
            return nodes.layout_of(nodes.example(each)) == nodes.layout_of(
                nodes.example(nodes.first_input(each))
            )
        return each.target in (aten.clone.default, aten.alias.default)

    node = nodes.strip(node, is_copy)
    if node.target not in (aten.view.default, aten._unsafe_view.default):
        return node
    expanded = nodes.strip(nodes.first_input(node), is_copy)
    if expanded.target is not aten.expand.default or nodes.example(expanded).dim() != 5:
        return node
    added = nodes.strip(nodes.first_input(expanded), is_copy)
    batch, heads, repeats, *rest = nodes.example(expanded).shape
    joins_heads = all(map(nodes.is_same_number, nodes.example(node).shape, (batch, heads * repeats, *rest)))
    is_repeat = added.target is aten.unsqueeze.default and added.args[1] == 2 and joins_heads
    return nodes.strip(nodes.first_input(added), is_copy) if is_repeat else node


class _Recorder:
    def __init__(self, model: Any, form: Form) -> None:
        named = itertools.chain(model.named_parameters(), model.named_buffers())
        self.form, self.tracer = form, Tracer({id(tensor): name for name, tensor in named})
        self.layers: dict[tuple[Node, Node], int] = {}  # by their keys and values
        self.tracer.replacements = {
            "scaled_dot_product_attention": self._attend,
            "_grouped_mm": self._multiply_groups,
            "grouped_mm_fallback": self._multiply_groups,
        }

    def request(
        self,
        request: Request,
        layer: int,
        setting: float,
        arrays: list[Tensor],
        shape: Any,
        dtype: torch.dtype = torch.float32,
    ) -> Any:
        return self.tracer.call(cache_request, [request, layer, setting, *arrays], shape, dtype)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        with private.without_torch_function():
            held = _without_repeats(self.tracer.node(key)), _without_repeats(self.tracer.node(value))
        masks = [] if attn_mask is None else [attn_mask]
        if held not in self.layers or dropout_p or is_causal or any(x.dim() != 4 for x in (query, *masks)):
            return None
        if not all(nodes.is_same_number(mask.shape[3], key.shape[2]) for mask in masks):
            return None
        rows = query.transpose(1, 2).float()
        arrays = [rows, *(mask if mask.dtype is torch.bool else mask.float() for mask in masks)]
        scale = query.shape[3] ** -0.5 if scale is None else float(scale)
        output: Tensor = self.request(
            Request.ATTEND, self.layers[held], scale, arrays, (*rows.shape[:3], value.shape[3])
        )
        return output.to(query.dtype).transpose(1, 2)

    def _multiply_groups(self, rows: Tensor, weights: Tensor, offs: Tensor, **others: Any) -> Tensor | None:
        if rows.dim() != 2 or weights.dim() != 3 or any(each is not None for each in others.values()):
            return None
        shape = rows.shape[0], weights.shape[2]
        product: Tensor = self.tracer.call(grouped_product, [rows, weights, offs], shape, rows.dtype)
        return product

    def cache(self, windows: list[int], first: int, past: Any, length: Tensor) -> DynamicCache:
        cache = DynamicCache()
        cache.layers = [_Layer(self, first + i, window, past, length) for i, window in enumerate(windows)]
        cache.layer_class_to_replicate = None
        return cache


def windows_of(cache: DynamicCache) -> list[int]:
    """For each layer, how many tokens a token sees, or 0 for all."""
    for kind in map(type, cache.layers):
        require(kind in (DynamicLayer, DynamicSlidingWindowLayer), f"keys and values, not a {kind.__name__}")
    return [getattr(layer, "sliding_window", 0) for layer in cache.layers]


def _arguments(model: Any, form: Form, inputs: Mapping[str, Tensor], is_padded: bool) -> dict[str, Any]:
    """Those that `generate` would give the model's `prepare_inputs_for_generation`, less the cache."""
    takes = inspect.signature(model.forward).parameters
    arguments: dict[str, Any] = {"use_cache": True, "next_sequence_length": inputs["positions"].shape[1]}
    if "logits_to_keep" in takes:
        arguments["logits_to_keep"] = inputs["kept"]
    if not form.encoded:
        given = {"attention_mask": inputs["mask"], "position_ids": inputs["positions"]}
        return arguments | {name: tensor for name, tensor in given.items() if name in takes}
    arguments["encoder_outputs"] = BaseModelOutput(last_hidden_state=inputs["encoded"])
    if form.encoder_mask:
        arguments["attention_mask"] = inputs["encoder_mask"]
    # Without a mask, Transformers would choose between causal and full attention by the sizes.
    if not is_padded:
        arguments["decoder_attention_mask"] = inputs["mask"]
    return arguments


def _trace(model: Any, form: Form, is_padded: bool) -> Recording:
    windows = windows_of(DynamicCache(config=model.config.get_text_config(decoder=True)))
    with private.symbolic_sizes(_EXAMPLE_SIZES) as (sizes, guards), fakes.corrected():
        recorder = _Recorder(model, form)
        tracer, rows, inputs = recorder.tracer, sizes["rows"], dict[str, Any]()
        if form.encoded:
            dtype, width = form.encoded
            inputs["encoded"] = tracer.input("encoded", (rows, sizes["encoded"], width), dtype)
            inputs["encoder_mask"] = tracer.input(
                "encoder_mask", (rows, sizes[form.encoder_mask or "encoded"])
            )
        context = [*map(tracer.node, inputs.values())]
        for name, size in (("positions", "queries"), ("ids", "keys"), ("mask", "keys")):
            inputs[name] = tracer.input(name, (rows, sizes[size]))
        inputs["past"], inputs["kept"] = tracer.input("past", ()), tracer.input("kept", (sizes["kept"],))
        own = [tracer.node(inputs[name]) for name in ("ids", "mask", "positions", "past", "kept")]
        with private.seen_as_compiling(), tracer:
            past = inputs["past"] if is_padded else sizes["keys"] - sizes["queries"]
            cache: Any = recorder.cache(windows, 0, past, inputs["ids"])
            if form.encoded:
                crossing = recorder.cache([0] * len(windows), len(windows), 0, inputs["encoded"])
                cache = EncoderDecoderCache(cache, crossing)
            arguments = _arguments(model, form, inputs, is_padded)
            prepared = model.prepare_inputs_for_generation(inputs["ids"], cache=cache, **arguments)
            logits = model(**prepared, return_dict=True).logits
            require(logits.dim() == 3, "logits with three dimensions")
            if not nodes.is_same_number(logits.shape[1], sizes["kept"]):
                require(nodes.is_same_number(logits.shape[1], sizes["queries"]), "logits for each token")
                logits = logits.index_select(1, inputs["kept"])
            result = tracer.node(logits.float())
        require(recorder.layers, "a model that uses its cache")
        tracer.finish()
    multiple = _KEY_MULTIPLE if is_padded else 1
    return Recording(
        tracer.graph,
        own,
        context,
        tracer.weights,
        result,
        len(windows),
        multiple,
        _most_keys(guards),
        sizes["group"],
    )


def _most_keys(guards: list[private.SizeGuard]) -> int:
    """The trace holds for the sizes that pass its guards. Those may limit the length, and nothing else."""
    most = NO_LIMIT
    for text, names, numbers, holds in guards:
        marks = {number + step for number in (3, 6, 9, 100, 100_000, *numbers) for step in (-1, 0, 1)}
        for values in itertools.product(sorted(mark for mark in marks if mark > 1), repeat=len(names)):
            sizes = dict(zip(names, values, strict=True))
            lengths = [sizes[name] for name in ("kept", "queries", "keys") if name in sizes]
            if lengths == sorted(lengths) and not holds(*values):
                is_limit = len(lengths) == len(names) and lengths[-1] > _EXAMPLE_SIZES["keys"]
                require(is_limit, f"code that serves all sizes, but it assumes {text}")
                most = min(most, lengths[-1] - 1)
    return most


def record(model: Any, form: Form) -> Recording:
    """Raises an exception, of any type, for a model that cannot be recorded."""
    # The flag says that the model works with a static cache, which is longer than its contents.
    if getattr(model, "_can_compile_fullgraph", False) and not (form.encoded and form.has_decoder_mask):
        try:
            return _trace(model, form, is_padded=True)
        except Exception:  # The plain form may still serve, and else it gives the reason.
            pass
    return _trace(model, form, is_padded=False)
