"""Decoder layers of the Llama and Qwen3 families, built from a model's configuration alone."""

from __future__ import annotations

import importlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import forklab.graph as fl
from forklab import dtypes
from forklab.dtypes import DType
from forklab.errors import GraphError
from forklab.graph import Graph, Tensor
from forklab.graph.documents import malformed_as_error, parse_object, read_text


@dataclass(frozen=True)
class Decoder:
    hidden: int
    inner: int
    heads: int
    key_heads: int
    head_size: int
    eps: float = 1e-6
    normalises_heads: bool = False  # Qwen3 applies RMSNorm to each query and key
    attention_bias: bool = False
    mlp_bias: bool = False


QWEN3_0_6B = Decoder(hidden=1024, inner=3072, heads=16, key_heads=8, head_size=128, normalises_heads=True)


def gated_mlp(x: Tensor, inner: int, eps: float = 1e-6, has_bias: bool = False) -> Tensor:
    """`x + down(silu(gate(h)) * up(h))`, where `h` is `x` after RMSNorm."""
    hidden = _normalised("mlp_norm", x, eps)
    gate, up = _projected("gate", hidden, inner, has_bias), _projected("up", hidden, inner, has_bias)
    return x + _projected("down", fl.silu(gate) * up, x.shape[-1], has_bias)


def decoder_layer(model: Decoder, tokens: int, cache: int, dtype: DType) -> tuple[Tensor, ...]:
    """The new hidden states, then the keys and the values to append to the cache.

    The query, key and value weights are stacked in one matrix, as inference servers hold them.
    """
    size = model.head_size
    x = fl.tensor("x", (tokens, model.hidden), dtype)
    cos, sin = fl.tensor("cos", (tokens, size), dtype), fl.tensor("sin", (tokens, size), dtype)
    counts = (model.heads, model.key_heads, model.key_heads)
    packed = _projected(
        "qkv", _normalised("attention_norm", x, model.eps), sum(counts) * size, model.attention_bias
    )
    query, key, value = packed.reshape(1, tokens, sum(counts), size).split(counts, dim=2)
    if model.normalises_heads:
        query, key = _normalised("q_norm", query, model.eps), _normalised("k_norm", key, model.eps)
    query, key = (fl.rotary_embedding(each.transpose(1, 2), cos, sin) for each in (query, key))
    value = value.transpose(1, 2)
    keys, values, mask = key, value, None
    if cache:
        past = (1, model.key_heads, cache, size)
        keys = fl.cat([fl.tensor("key_cache", past, dtype), key], dim=2)
        values = fl.cat([fl.tensor("value_cache", past, dtype), value], dim=2)
        if tokens > 1:  # the causal flag would put the diagonal at the start of the cache
            mask = fl.tensor("mask", (tokens, cache + tokens), "bool")
    attended = fl.scaled_dot_product_attention(query, keys, values, mask, is_causal=not cache)
    merged = attended.transpose(1, 2).reshape(tokens, model.heads * size)
    x = x + _projected("out", merged, model.hidden, model.attention_bias)
    return gated_mlp(x, model.inner, model.eps, model.mlp_bias), key, value


def from_model(model: str | os.PathLike[str], layer: int, tokens: int, cache: int, dtype: object) -> Graph:
    with malformed_as_error(str(model)):
        config = parse_object(read_text(_config_path(model)))
        decoder = _read_decoder(config, layer)
        kind = dtypes.dtype(dtype or config.get("dtype") or config.get("torch_dtype") or "bf16")
        return Graph(*decoder_layer(decoder, tokens, cache, kind), name=f"{model} layer {layer}")


def _normalised(name: str, x: Tensor, eps: float) -> Tensor:
    return fl.rms_norm(x, fl.tensor(name, x.shape[-1:], x.dtype), eps)


def _projected(name: str, x: Tensor, size: int, has_bias: bool) -> Tensor:
    weight = fl.tensor(f"w_{name}", (size, x.shape[-1]), x.dtype)
    return fl.linear(x, weight, fl.tensor(f"b_{name}", (size,), x.dtype) if has_bias else None)


def _config_path(model: str | os.PathLike[str]) -> Path:
    """A local file or folder wins. Only a name of the form owner/model is asked of the Hub."""
    path = Path(model)
    if path.is_dir():
        if not (path / "config.json").exists():
            raise GraphError("the folder has no config.json")
        return path / "config.json"
    if path.exists() or path.suffix == ".json" or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(model)):
        return path
    try:
        return Path(importlib.import_module("huggingface_hub").hf_hub_download(str(model), "config.json"))
    except ImportError:
        raise GraphError("no such file; for a Hugging Face name, pip install huggingface_hub") from None
    except Exception as error:  # the Hub's client raises its own errors, and those of its HTTP library
        raise GraphError(f"no such file, and Hugging Face gave no config.json: {error}") from error


def _read_decoder(config: dict[str, Any], layer: int) -> Decoder:
    def count(key: str, default: int | None = None) -> int:
        value = default if config.get(key) is None else config[key]
        if not isinstance(value, int) or value < 1:
            raise GraphError(f"{key} must be a positive integer, not {value!r}")
        return value

    family = config["model_type"]
    if family not in ("llama", "qwen3"):
        raise GraphError(f"model_type {family!r} is not llama or qwen3; trace its layer with from_torch")
    if not 0 <= layer < (layers := count("num_hidden_layers")):
        raise GraphError(f"there is no layer {layer}; the layers are 0 to {layers - 1}")
    if config.get("hidden_act", "silu") != "silu":
        raise GraphError(f"unsupported hidden_act {config['hidden_act']!r}")
    if config.get("layer_types"):
        is_sliding = config["layer_types"][layer] != "full_attention"
    else:
        is_sliding = config.get("use_sliding_window") and layer >= config.get("max_window_layers", 0)
    if is_sliding:
        raise GraphError(f"layer {layer} has sliding-window attention, which is unsupported")
    hidden, heads = count("hidden_size"), count("num_attention_heads")
    return Decoder(
        hidden=hidden,
        inner=count("intermediate_size"),
        heads=heads,
        key_heads=count("num_key_value_heads", heads),
        head_size=count("head_dim", 128 if family == "qwen3" else hidden // heads),
        eps=config.get("rms_norm_eps", 1e-6),
        normalises_heads=family == "qwen3",
        attention_bias=bool(config.get("attention_bias")),
        mlp_bias=bool(config.get("mlp_bias")),
    )
