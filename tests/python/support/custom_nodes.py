"""Models with custom nodes, and plugins for them that serve both back ends."""

import contextlib

from onnx import helper

import graphs
import isobit


class Graph(graphs.Graph):
    def custom(self, name, *operands, results=1, **attributes):
        domain, operator = name.split("::")
        label = f"{operator.lower()}{len(self.nodes)}"
        outputs = [f"{label}_{i}" for i in range(results)]
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        self.nodes.append(helper.make_node(operator, inputs, outputs, label, domain=domain, **attributes))
        return outputs[0] if results == 1 else outputs

    def model(self, **outputs):
        nodes = self.nodes + [helper.make_node("Identity", [x], [name]) for name, x in outputs.items()]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(nodes, "test", self.inputs, results, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)


@contextlib.contextmanager
def on_stream(stream):
    import torch

    with torch.cuda.stream(torch.cuda.ExternalStream(stream) if stream else torch.cuda.default_stream()):
        yield torch


def plugin(name, formula, outputs=lambda inputs, attributes: inputs[:1], **fields):
    """`formula` returns the outputs, from NumPy arrays as from PyTorch tensors."""

    def cpu(inputs, results, attributes):
        for result, value in zip(results, formula(*inputs, **attributes), strict=True):
            result[...] = value

    def cuda(inputs, results, attributes, stream):
        with on_stream(stream) as torch:
            cpu(list(map(torch.from_dlpack, inputs)), list(map(torch.from_dlpack, results)), attributes)

    return isobit.Plugin(name, outputs, cpu, cuda, **fields)
