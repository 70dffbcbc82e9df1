"""The weight matrices of each known architecture, as one rank of a tensor-parallel group holds them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeAlias

from tuner._core.blocks import GATES
from tuner._core.errors import InputError
from tuner._core.hardware import ceil_div
from tuner._core.settings import Settings


class Routing(NamedTuple):
    experts: int = 1
    per_token: int = 1


class Rows(NamedTuple):
    """How a layer's M follows from the tokens. With `item_tokens`, `fixed` is for each input of that many."""

    per_token: int = 1
    fixed: int = 0
    item_tokens: int = 0

    def at(self, tokens: int) -> int:
        return self.per_token * tokens + self.fixed * (ceil_div(tokens, self.item_tokens) if self.item_tokens else 1)


class Layer(NamedTuple):
    """A product that the modules at `paths` each make. A dense one is a lone expert.

    `dtype` is set if the layer keeps a type of its own, whatever the model's.
    """

    name: str
    n: int
    k: int
    paths: tuple[str, ...]
    routing: Routing = Routing()
    layout: str = "nt"
    bias: bool = False
    dtype: str | None = None
    rows: Rows = Rows()
    # The gated activation that follows it, where a kernel may fuse that.
    gate: str | None = None


Layers: TypeAlias = Iterator[Layer]
MAX_LAYERS = 2000
# Each layer's module within a block. Fused layers go by their first part.
_MODULES = {
    **{name: f"self_attn.{name}_proj" for name in ("q", "k", "v", "o", "q_a", "q_b", "kv_b")},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    **{f"shared_{name}": f"mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down")},
    **dict.fromkeys(("expert_gate", "expert_up"), "mlp.experts.gate_up_proj"),
    "expert_down": "mlp.experts.down_proj",
    "kv_a": "self_attn.kv_a_proj_with_mqa",
    "router": "mlp.gate",
    "shared_weight": "mlp.shared_expert_gate",
}


def _layer(name: str, n: int, k: int, blocks: Iterable[int], module: str = "") -> Layer:
    return Layer(name, n, k, tuple(f"model.layers.{block}.{_MODULES[module or name]}" for block in blocks))


@dataclass(frozen=True)
class Model:
    settings: Settings
    ranks: int
    fused: bool

    @property
    def hidden(self) -> int:
        return self.settings.size("hidden_size")

    @property
    def blocks(self) -> range:
        return self.count_blocks("num_hidden_layers")

    def count_blocks(self, key: str) -> range:
        if (count := self.settings.size(key)) > MAX_LAYERS:
            raise InputError(f"{key} is {count}, and may be {MAX_LAYERS:,} at the most.")
        return range(count)

    def other_blocks(self, blocks: Iterable[int]) -> list[int]:
        return sorted(set(self.blocks).difference(blocks))

    def share(self, size: int, what: str) -> int:
        if size % self.ranks:
            raise InputError(f"--tp {self.ranks} does not divide {what}, which is {size}. Choose a size that does.")
        return size // self.ranks

    def shared(self, key: str) -> int:
        return self.share(self.settings.size(key), key)

    def side_by_side(self, name: str, widths: Mapping[str, int], blocks: Sequence[int]) -> Layers:
        """Projections of the block's input, which servers run as one."""
        for part, width in ({name: sum(widths.values())} if self.fused else widths).items():
            yield _layer(part, width, self.hidden, blocks, next(iter(widths)) if self.fused else part)

    def mlp(self, prefix: str, width: int, blocks: Sequence[int]) -> Layers:
        yield from self.side_by_side(f"{prefix}gate_up", {f"{prefix}gate": width, f"{prefix}up": width}, blocks)
        yield _layer(f"{prefix}down", self.hidden, width, blocks)

    def dense_mlp(self, blocks: Sequence[int]) -> Layers:
        if blocks:
            for layer in self.mlp("", self.shared("intermediate_size"), blocks):
                yield layer._replace(bias=bool(self.settings.get("mlp_bias")))

    def experts(self, width_key: str, blocks: Sequence[int]) -> Layers:
        experts = self.settings.size("num_experts", "num_local_experts", "n_routed_experts")
        routing = Routing(experts, self.settings.size("num_experts_per_tok"))
        if routing.per_token > experts:
            raise InputError(f"num_experts_per_tok is {routing.per_token}, of only {experts} experts. Correct one.")
        yield _layer("router", experts, self.hidden, blocks)
        gate = GATES.get(self.settings.text("hidden_act") or "")
        for layer in self.mlp("expert_", self.shared(width_key), blocks):
            yield layer._replace(routing=routing, gate=gate if layer.name == "expert_gate_up" else None)

    def head(self, hidden: int) -> Layer:
        return Layer("lm_head", ceil_div(self.settings.size("vocab_size"), self.ranks), hidden, ("lm_head",))


def _attention(model: Model, needs: tuple[str, ...], qkv_bias: bool) -> Layers:
    """`needs` names the settings whose default in Transformers is not the usual one."""
    settings = model.settings
    for key in needs:
        if key not in settings:
            settings.size(key)
    heads = settings.size("num_attention_heads")
    kv_heads = settings.size("num_key_value_heads", default=heads)
    head_dim = settings.size("head_dim", default=None if model.hidden % heads else model.hidden // heads)
    q = model.shared("num_attention_heads") * head_dim
    # With fewer of them than ranks, several ranks hold the same one.
    kv = head_dim * (1 if model.ranks % kv_heads == 0 else model.share(kv_heads, "num_key_value_heads"))
    bias = bool(settings.get("attention_bias"))
    for layer in model.side_by_side("qkv", {"q": q, "k": kv, "v": kv}, model.blocks):
        yield layer._replace(bias=bias or qkv_bias)
    yield _layer("o", model.hidden, q, model.blocks)._replace(bias=bias)


def _llama(model: Model, needs: tuple[str, ...] = (), qkv_bias: bool = False) -> Layers:
    yield from _attention(model, needs, qkv_bias)
    yield from model.dense_mlp(model.blocks)
    yield model.head(model.hidden)


def _phi3(model: Model) -> Layers:
    """QKV and gate-up are single layers even in plain Transformers."""
    for layer in _llama(replace(model, fused=True)):
        yield _renamed(_renamed(layer, "q_proj", "qkv_proj"), "gate_proj", "gate_up_proj")


def _renamed(layer: Layer, old: str, new: str) -> Layer:
    return layer._replace(paths=tuple(path.replace(old, new) for path in layer.paths))


def _mixtral(model: Model, needs: tuple[str, ...] = ()) -> Layers:
    yield from _attention(model, needs, False)
    yield from model.experts("intermediate_size", model.blocks)
    yield model.head(model.hidden)


def _qwen_moe(model: Model, *, shared_expert: bool) -> Layers:
    step = model.settings.size("decoder_sparse_step", default=1)
    sparse = sorted(set(model.blocks[step - 1 :: step]) - model.settings.indices("mlp_only_layers"))
    yield from _attention(model, _KV, qkv_bias=shared_expert and model.settings.get("qkv_bias") is not False)
    yield from model.dense_mlp(model.other_blocks(sparse))
    yield from model.experts("moe_intermediate_size", sparse)
    if shared_expert:
        for layer in model.mlp("shared_", model.shared("shared_expert_intermediate_size"), sparse):
            yield _renamed(layer, "shared_experts", "shared_expert")
        yield _layer("shared_weight", 1, model.hidden, sparse)
    yield model.head(model.hidden)


def _latent_attention(model: Model) -> Layers:
    size, blocks, heads = model.settings.size, model.blocks, model.shared("num_attention_heads")
    plain, rotary, value = size("qk_nope_head_dim"), size("qk_rope_head_dim"), size("v_head_dim")
    q, kv_rank = heads * (plain + rotary), size("kv_lora_rank")
    # Every rank makes the whole of each latent vector. A null rank means that queries are not compressed.
    if q_rank := size("q_lora_rank", default=0 if "q_lora_rank" in model.settings else None):
        yield from model.side_by_side("qkv_a", {"q_a": q_rank, "kv_a": kv_rank + rotary}, blocks)
        yield _layer("q_b", q, q_rank, blocks)
    else:
        yield _layer("q", q, model.hidden, blocks)
        yield _layer("kv_a", kv_rank + rotary, model.hidden, blocks)
    yield _layer("kv_b", heads * (plain + value), kv_rank, blocks)
    yield _layer("o", model.hidden, heads * value, blocks)


def _deepseek(model: Model) -> Layers:
    size = model.settings.size
    step = size("moe_layer_freq", default=1)
    sparse = model.blocks[ceil_div(size("first_k_dense_replace", minimum=0), step) * step :: step]
    yield from _latent_attention(model)
    yield from model.dense_mlp(model.other_blocks(sparse))
    yield from model.experts("moe_intermediate_size", sparse)
    if shared := size("n_shared_experts", default=0 if "n_shared_experts" in model.settings else None, minimum=0):
        yield from model.mlp("shared_", shared * model.shared("moe_intermediate_size"), sparse)
    yield model.head(model.hidden)


def _gpt2(model: Model) -> Layers:
    """Its Conv1D layers keep their weights [K,N], and QKV is one of them even in plain Transformers."""
    size = model.settings.size
    if model.settings.get("add_cross_attention"):
        raise InputError("GPT-2 with add_cross_attention is not supported. Record a cuBLASLt log of it instead.")
    hidden, blocks = size("n_embd"), model.count_blocks("n_layer")
    model.shared("n_head")
    heads, inner = model.shared("n_embd"), model.share(size("n_inner", default=4 * hidden), "n_inner")
    shapes = {"qkv": (3 * heads, hidden), "o": (hidden, heads), "up": (inner, hidden), "down": (hidden, inner)}
    modules = "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"
    for (name, (n, k)), module in zip(shapes.items(), modules, strict=True):
        yield Layer(name, n, k, tuple(f"transformer.h.{block}.{module}" for block in blocks), layout="nn", bias=True)
    yield model.head(hidden)


_KV = ("num_key_value_heads",)
_KV_AND_HEAD = ("num_key_value_heads", "head_dim")


def _each(names: str, layers: Callable[[Model], Layers]) -> dict[str, Callable[[Model], Layers]]:
    return dict.fromkeys(names.split(), layers)


# By `model_type`. Many others have these settings and yet other layers, so nothing is inferred from the settings.
ARCHITECTURES = {
    **_each("llama granite olmo olmo2 cohere", _llama),
    **_each("phi3", _phi3),
    **_each("mistral smollm3", partial(_llama, needs=_KV)),
    **_each("qwen2 qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text", partial(_llama, needs=_KV, qkv_bias=True)),
    **_each("qwen3 qwen3_vl_text gemma gemma2 gemma3_text", partial(_llama, needs=_KV_AND_HEAD)),
    **_each("mixtral", partial(_mixtral, needs=_KV)),
    **_each("olmoe", _mixtral),
    **_each("qwen2_moe", partial(_qwen_moe, shared_expert=True)),
    **_each("qwen3_moe qwen3_vl_moe_text", partial(_qwen_moe, shared_expert=False)),
    **_each("deepseek_v2 deepseek_v3", _deepseek),
    **_each("gpt2", _gpt2),
}
