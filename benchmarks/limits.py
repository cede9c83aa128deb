"""Measures how quickly a model past each limit is refused: `python -m benchmarks.limits`."""

import json
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from onnx import parser

NODES = 2**18
ENTRIES = 2**21
HEADER = '<ir_version: 10, opset_import: ["" : 18, "local" : 1]>\n'
FUNCTION = '\n<domain: "local", opset_import: ["" : 18, "local" : 1]>\n'
MEASURE = """
import json, re, sys, time, isobit
start = time.process_time()
try:
    isobit.build(sys.argv[1], target="cpu", threads=1, cache=False)
except isobit.Error as error:
    seconds, status = time.process_time() - start, open("/proc/self/status").read()
    print(json.dumps([str(error), seconds, int(re.search(r"VmHWM:\\s*(\\d+)", status)[1]) >> 10]))
else:
    sys.exit("the model was not refused")
"""


class Case(NamedTuple):
    file: str
    content: Callable[[], bytes]
    cause: str


class Refusal(NamedTuple):
    message: str
    cpu_seconds: float
    peak_mib: int


def field(number: int, content: bytes) -> bytes:
    """A protobuf field, since onnx itself refuses to write most of these models."""
    head, length = bytes([number << 3 | 2]), len(content)
    while length >= 128:
        head, length = head + bytes([length & 127 | 128]), length >> 7
    return head + bytes([length]) + content


def model(text: str) -> bytes:
    return parser.parse_model(HEADER + text).SerializeToString()


def graph(body: str, shape: str = "3", functions: str = "") -> bytes:
    return model(f"g (float[{shape}] x) => (float[] y) {{ {body} }} {functions}")


def nested_graphs() -> bytes:
    inner = b""
    for _ in range(5000):
        inner = field(1, field(4, b"If") + field(5, field(6, inner)))
    return field(7, inner)


def doubling_functions() -> bytes:
    calls = [f"f{i} (x) => (y) {{ t = local.f{i + 1}(x)  y = local.f{i + 1}(t) }}" for i in range(50)]
    return graph("y = local.f0(x)", functions=FUNCTION.join(["", *calls, "f50 (x) => (y) { y = Neg(x) }"]))


def nested_loops() -> bytes:
    """They carry a sequence, and so are unrolled."""
    body = "r3 = Identity(s3)"
    for i in (3, 2, 1):
        inside = f"b (int64 i{i}, bool c{i}, seq(float) s{i}) => (bool c{i}, seq(float) r{i}) {{ {body} }}"
        body = f'r{i - 1} = Loop <body = {inside}> (n, "", s{i - 1})'
    start = "n = Constant <value_int = 4000> ()  s0 = SequenceConstruct(x)"
    return graph(f"{start}  {body}  y = ConcatFromSequence <axis = 0> (r0)")


def many_primitives() -> bytes:
    return graph(
        " ".join(f"s{i} = SplitToSequence(t{i}) t{i + 1} = Neg(t{i})" for i in range(20)).replace("t0", "x")
        + " y = Neg(x)",
        "65536",
    )


def huge_constant() -> bytes:
    ends = (
        "a = Constant <value_float = 0.0> ()  b = Constant <value_float = 1e11> ()  c = Constant <value_float = 1.0> ()"
    )
    return graph(f"{ends}  r = Range(a, b, c)  s = ReduceSum(r)  y = Add(x, s)")


def symbol(nodes: str) -> bytes:
    return f'{{"heads": [[0, 0]], "nodes": [{nodes}]}}'.encode()


CASES = {
    "nodes": Case("m.onnx", lambda: field(7, field(1, field(4, b"Neg")) * (NODES + 1)), "262144 nodes"),
    "stored tensors": Case("m.onnx", lambda: field(7, field(5, b"") * 2**24), "262144 stored tensors"),
    "entries": Case("m.onnx", lambda: field(7, field(1, field(5, b"") * 2**24)), "2097152 names"),
    "nested graphs": Case("m.onnx", nested_graphs, "64 levels"),
    "functions": Case("m.onnx", doubling_functions, "262144 nodes after"),
    "loops": Case("m.onnx", nested_loops, "262144 nodes after"),
    "primitives": Case("m.onnx", many_primitives, "262144 primitives"),
    "rank": Case("m.onnx", lambda: graph("y = Neg(x)", ",".join("1" * 17)), "limit of 16"),
    "rank of a result": Case(
        "m.onnx", lambda: graph("i = Cast <to = 7> (x)  y = Gather(x, i)", ",".join("1" * 9)), "limit is 16"
    ),
    "size": Case("m.onnx", lambda: graph("y = Neg(x)", f"{2**40 + 1}"), "1099511627776"),
    "elements": Case("m.onnx", lambda: graph("y = Neg(x)", f"{2**24},{2**24},2"), "elements in a tensor"),
    "computed constants": Case("m.onnx", huge_constant, "bytes of constants"),
    "MXNet nodes": Case("m-symbol.json", lambda: symbol(",".join(['{"op": "null"}'] * (NODES + 1))), "262144 nodes"),
    "MXNet entries": Case("m-symbol.json", lambda: symbol(f'{{"inputs": [{"[0,0]," * ENTRIES}]}}'), "2097152 names"),
    "MXNet nesting": Case("m-symbol.json", lambda: b'{"a": ' * 2**22, "64 levels"),
    "MXNet tensors": Case("m-0000.params", lambda: struct.pack("<3Q", 0x112, 0, 2**60), "262144 stored tensors"),
}


def refuse(case: Case, folder: Path) -> Refusal:
    """In a process of its own, whose peak memory includes Python's."""
    (folder / "m-symbol.json").write_bytes(symbol('{"op": "null"}'))
    (folder / case.file).write_bytes(case.content())
    answer = subprocess.check_output([sys.executable, "-c", MEASURE, folder / case.file])
    return Refusal(*json.loads(answer))


def main() -> None:
    print("| past the limit | CPU seconds | peak MiB |\n|---|---|---|")
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            refusal = refuse(case, Path(folder))
        print(f"| {name} | {refusal.cpu_seconds:.2f} | {refusal.peak_mib} |")


if __name__ == "__main__":
    main()
