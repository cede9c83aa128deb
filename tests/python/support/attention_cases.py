"""Attention under each kind of mask: its model, its inputs, and its result in float64."""

from dataclasses import dataclass, replace

import numpy as np

from benchmarks import seeded
from graphs import Graph

ARITHMETICS = {
    "float32": {},
    "ieee fp16": {"precision": "fp16"},
    "sm_90 fp16": {"precision": "fp16", "emulate": "sm_90"},
    "sm_90 bf16": {"precision": "bf16", "emulate": "sm_90"},
}
LOWEST = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class Case:
    """The queries are the last tokens. Sample 0 is padded before its keys, and sample 1 after them."""

    queries: int = 70
    keys: int = 300
    depth: int = 64
    width: int | None = None
    heads: int = 2
    shared_heads: int = 1
    causal: bool = False
    window: int | None = None
    padding: tuple[int, int] | None = None
    fill: float | None = None
    """If given, the mask is a float with this for false."""
    dense: bool = False
    """The whole mask is an input."""
    cap: float = 0.0
    scale: float | None = None
    is_open: bool = False

    def but(self, **changes):
        return replace(self, **changes)

    def model(self):
        g = Graph(opset=23)
        batch, queries, keys = ("n", "m", "t") if self.is_open else (2, self.queries, self.keys)
        q = g.input("q", [batch, self.heads, queries, self.depth])
        k = g.input("k", [batch, self.shared_heads, keys, self.depth])
        v = g.input("v", [batch, self.shared_heads, keys, self.width or self.depth])
        mask = g.input("mask", [batch, 1, queries, keys], bool) if self.dense else self._mask(g, batch, keys)
        if self.fill is not None:
            mask = g.Where(mask, 0.0, self.fill)
        attributes = {"softcap": self.cap} | ({} if self.scale is None else {"scale": self.scale})
        return g.model(y=g.Attention(q, k, v, *([mask] if mask else []), **attributes))

    def _mask(self, g, batch, keys):
        """As transformers builds it."""
        parts = []
        if self.causal:
            queries, count = (g.Gather(g.Shape(name), np.int64(2)) for name in "qk")
            key = g.Range(np.int64(0), count, np.int64(1))
            query = g.Unsqueeze(g.Range(g.Sub(count, queries), count, np.int64(1)), [1])
            parts.append(g.LessOrEqual(key, query))
            if self.window:
                parts.append(g.Greater(key, g.Sub(query, np.int64(self.window))))
        if self.padding:
            parts.append(g.Unsqueeze(g.Cast(g.input("mask", [batch, keys], np.int64), to=9), [1, 2]))
        while len(parts) > 1:
            parts.append(g.And(parts.pop(), parts.pop()))
        return parts[0] if parts else None

    def present(self):
        before, after = self.padding or (0, 0)
        return np.stack([np.arange(self.keys) >= before, np.arange(self.keys) < self.keys - after])

    def visible(self):
        behind = np.arange(self.keys - self.queries, self.keys)[:, None] - np.arange(self.keys)
        band = (behind >= 0) & (behind < (self.window or self.keys)) if self.causal else np.ones_like(behind, bool)
        return band & self.present()[:, None, None, :]

    def inputs(self):
        inputs = {
            "q": 2 * seeded.normal("q", (2, self.heads, self.queries, self.depth), 1.0),
            "k": seeded.normal("k", (2, self.shared_heads, self.keys, self.depth), 1.0),
            "v": seeded.normal("v", (2, self.shared_heads, self.keys, self.width or self.depth), 1.0),
        }
        # Both 16-bit types hold these exactly.
        inputs = {name: np.round(x * 16) / 16 for name, x in inputs.items()}
        if self.dense or self.padding:
            inputs["mask"] = self.visible() if self.dense else self.present().astype(np.int64)
        return inputs

    def exact(self, inputs):
        q, k, v = (inputs[name].astype(np.float64) for name in "qkv")
        k, v = (np.repeat(x, self.heads // self.shared_heads, 1) for x in (k, v))
        scores = q @ k.swapaxes(2, 3) * (self.depth**-0.5 if self.scale is None else self.scale)
        if self.cap:
            scores = self.cap * np.tanh(scores / self.cap)
        scores = np.where(self.visible(), scores, scores + (self.fill or -np.inf))
        largest = scores.max(-1, keepdims=True)
        weights = np.exp(scores - np.where(np.isinf(largest), 0, largest))
        return weights / np.maximum(weights.sum(-1, keepdims=True), 1) @ v


def poisoned(case, inputs):
    """With NaN and infinities in the padding, and in the keys of the last token but two."""
    k, v = inputs["k"].copy(), inputs["v"].copy()
    absent = np.broadcast_to(~case.present()[:, None, :], k.shape[:3])
    k[absent], v[absent] = np.nan, np.inf
    v[:, :, -3, :3] = np.nan, np.inf, -np.inf
    return inputs | {"k": k, "v": v}


CASES = {
    "plain": Case(),
    "whole blocks": Case(queries=256, keys=256, depth=128, heads=1),
    "narrow heads": Case(depth=24, causal=True, queries=130),
    "heads of 40": Case(depth=40, queries=200, keys=77, shared_heads=2),
    "odd heads": Case(depth=37, width=21, queries=33, causal=True),
    "heads of 256": Case(depth=256, queries=20, keys=200, causal=True, padding=(70, 9)),
    "heads of 512": Case(depth=512, queries=9, keys=130, heads=1),
    "wide odd values": Case(depth=80, width=300, queries=9, keys=140, heads=1, padding=(3, 3)),
    "causal": Case(queries=300, causal=True, heads=1),
    "window": Case(queries=90, keys=700, depth=48, causal=True, window=100, is_open=True),
    "padded": Case(queries=128, keys=128, padding=(37, 20)),
    "padded and causal": Case(queries=200, keys=200, depth=96, heads=1, causal=True, padding=(131, 20), is_open=True),
    "lowest float": Case(queries=200, keys=200, heads=1, causal=True, padding=(131, 20), fill=LOWEST),
    "large penalty": Case(padding=(150, 20), fill=-1e9),
    "dense": Case(queries=140, keys=420, depth=16, causal=True, window=90, padding=(300, 20), dense=True),
    "soft cap": Case(causal=True, cap=3.0),
    "negative scale": Case(queries=20, scale=-0.1, padding=(5, 5)),
    "segments": Case(queries=5, keys=4500, heads=1, causal=True, padding=(200, 70)),
    "narrow segments": Case(queries=3, keys=4500, depth=8, heads=1),
    "wide segments": Case(queries=2, keys=4300, depth=136, heads=1),
    "many tiles": Case(queries=130, keys=150, depth=40, heads=37, causal=True),
    "one query": Case(queries=1, keys=333, depth=128, causal=True, window=200, padding=(150, 1)),
}
