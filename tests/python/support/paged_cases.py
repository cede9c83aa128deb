"""Attention over a paged cache, and the ordinary attention whose bits it must have."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

import isobit
from benchmarks import seeded
from onnx_text import model_of

TYPES = {"float": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
STATE = {"keys": "new_keys", "values": "new_values"}


class PagedCase(NamedTuple):
    type: str
    heads: int
    shared: int
    size: int
    sequences: tuple[tuple[int, int], ...]
    """The earlier and the new tokens of each."""
    window: int = 0
    cap: float = 0.0
    page: int = 16

    def __str__(self):
        return f"{self.type}-{self.heads}/{self.shared}x{self.size}-w{self.window}-{sum(n for _, n in self.sequences)}"

    def model(self):
        cache = f"{self.type}[pages, {self.page}, {self.shared}, {self.size}]"
        wide, narrow = (f"{self.type}[tokens, {count * self.size}]" for count in (self.heads, self.shared))
        return model_of(
            f"""({wide} q, {narrow} k, {narrow} v, {cache} keys, {cache} values, int32[ends] starts, int32[n] pasts,
                 int32[n, width] table) => ({wide} y, {cache} new_keys, {cache} new_values)""",
            f"""y, new_keys, new_values = com.microsoft.PagedAttention <num_heads = {self.heads},
                kv_num_heads = {self.shared}, local_window_size = {self.window or -1}, softcap = {self.cap},
                scale = 0.25> (q, k, v, keys, values, starts, pasts, table)""",
        )

    def tensors(self, sequence):
        """Its new queries, and all its keys and values, as [tokens, heads, size]."""
        past, new = self.sequences[sequence]
        shapes = {"q": (new, self.heads), "k": (past + new, self.shared), "v": (past + new, self.shared)}
        return [seeded.normal(f"{x}{sequence}", (*s, self.size)).astype(TYPES[self.type]) for x, s in shapes.items()]

    def inputs(self):
        """The pages are shuffled, and what no sequence has written is NaN."""
        counts = [-(-(past + new) // self.page) for past, new in self.sequences]
        free = iter(np.random.default_rng(0).permutation(sum(counts) + 2))
        table = np.zeros((len(counts), max(counts)), np.int32)
        caches = np.full((2, sum(counts) + 2, self.page, self.shared, self.size), np.nan, TYPES[self.type])
        added = []
        for sequence, (past, new) in enumerate(self.sequences):
            table[sequence, : counts[sequence]] = [next(free) for _ in range(counts[sequence])]
            q, k, v = self.tensors(sequence)
            earlier = np.arange(past)
            caches[:, table[sequence, earlier // self.page], earlier % self.page] = k[:past], v[:past]
            added.append([x.reshape(new, x.shape[1] * self.size) for x in (q, k[past:], v[past:])])
        pasts, lengths = np.int32(self.sequences).T
        starts = np.cumsum([0, *lengths], dtype=np.int32)
        inputs = dict(zip("qkv", map(np.concatenate, zip(*added, strict=True)), strict=True))
        return inputs | {"keys": caches[0], "values": caches[1], "starts": starts, "pasts": pasts, "table": table}

    def by_ordinary_attention(self, **options):
        ports = {"q": f"{self.heads}, m", "k": f"{self.shared}, n", "v": f"{self.shared}, n"}
        signature = ", ".join(f"{self.type}[1, {sizes}, {self.size}] {name}" for name, sizes in ports.items())
        model = model_of(
            f"({signature}, bool[m, n] mask) => ({self.type}[1, {self.heads}, m, {self.size}] y)",
            f"y = Attention <scale = 0.25, softcap = {self.cap}> (q, k, v, mask)",
            opset=23,
        )
        engine, results = isobit.build(model, tune="none", **options), []
        for sequence, (past, new) in enumerate(self.sequences):
            distance = np.arange(past, past + new)[:, None] - np.arange(past + new)
            inputs = {name: x.swapaxes(0, 1)[None] for name, x in zip("qkv", self.tensors(sequence), strict=True)}
            y = engine.run(inputs | {"mask": (distance >= 0) & (distance < (self.window or 2**30))})["y"]
            results.append(y[0].swapaxes(0, 1).reshape(new, self.heads * self.size))
        return np.concatenate(results)


MIXED = ((0, 37), (200, 1), (5, 0), (127, 2), (300, 21))
LONG = ((2047, 2), (4200, 1), (3, 1))
CASES = [
    PagedCase("bfloat16", 8, 2, 64, MIXED),
    PagedCase("bfloat16", 4, 1, 128, LONG),
    PagedCase("float16", 3, 1, 24, (*MIXED, (0, 70)), window=40, page=5),
    PagedCase("float16", 2, 2, 64, LONG, window=2100, cap=3.0),
    PagedCase("bfloat16", 8, 1, 256, ((300, 1), (127, 2))),
    PagedCase("bfloat16", 20, 1, 256, ((4100, 1), (60, 7))),
    PagedCase("float", 6, 2, 40, MIXED, cap=3.0),
    PagedCase("float", 2, 1, 16, LONG, window=700),
]
