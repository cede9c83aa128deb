"""Writes the graph that calls the engines and runs the rest in PyTorch, and describes each engine's part."""

import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from isobit import _core, _tensors
from isobit.torch._layout import inverse, storage_order
from isobit.torch._partition import Partition, aten, is_view, is_write
from isobit.torch._sizes import Term, evaluate, is_variable, variables_in
from isobit.torch._steps import is_float, is_item


@dataclass
class Part:
    """What one engine computes."""

    name: str
    call: fx.Node
    nodes: list[fx.Node]
    weights: list[fx.Node]
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    # An input or output is dense in the order of axes that eager PyTorch has it in: (key, order, permuted key).
    before: list[tuple[int, list[int], int]] = field(default_factory=list)
    after: list[tuple[int, list[int], int]] = field(default_factory=list)


class Assembly:
    def __init__(self, source: fx.GraphModule, partition: Partition, device: torch.device) -> None:
        self._source, self._partition, self._steps, self._device = source, partition, partition.steps, device
        self.graph = fx.Graph()
        self.attributes: dict[str, Any] = {}
        self.parts: dict[int, Part] = {}
        self._values: dict[fx.Node, Any] = {}
        self._sizes: dict[int, Any] = {}

        for node in source.graph.find_nodes(op="placeholder"):
            self._values[node] = self.graph.placeholder(f"input{len(self._values)}")
        parts = partition.parts()
        writes = [node for node in partition.levels if is_write(node)]
        for node, level in sorted(partition.levels.items(), key=lambda entry: entry[1]):
            if level in parts and level not in self.parts:
                self._add_part(level, parts[level])
            deferred = partition.has_step(node) or partition.is_formula(node) or is_write(node)
            if node.op == "call_function" and not deferred:
                self._value(node)
        self._write(writes)
        self.graph.output(tuple(fx.map_arg(source.graph.output_node().args[0], self._value)))

    def program(self, part: Part) -> _core.AtenProgram:
        """It shares the weights' memory."""
        program = self._steps.program([])
        self._permute(program, part.before)
        self._steps.append(program, part.nodes)
        self._permute(program, part.after)
        self._steps.declare(program, part.inputs)
        program.inputs, program.outputs = part.inputs, part.outputs
        for node in part.weights:
            weight = self._attribute(node).detach().cpu().resolve_neg().contiguous()
            program.add_weight(self._steps.key(node), _tensors.view(weight, writable=False, device=0, stream=0))
        return program

    def state(self, part: Part) -> dict[str, str]:
        """The buffers that the engine may change where they lie, since nothing else reads their old or new value."""
        pairs = {}
        for write in self.graph.find_nodes(op="call_function", target=aten.copy_.default):
            buffer, new = write.args[:2]
            if buffer.op != "get_attr" or set(buffer.users) != {write, part.call} or len(new.users) != 1:
                continue
            if is_item(new) and new.args[0] is part.call and part.call.args[0].count(buffer) == 1:
                before, after = part.call.args[0].index(buffer), new.args[1]
                if self.types([part.inputs[before]]) == self.types([part.outputs[after]]):
                    pairs[f"input{before}"] = f"output{after}"
        return pairs

    def types(self, keys: list[int]) -> list[tuple[str, list[Term]]]:
        return [self._steps.types[key] for key in keys]

    def plugins(self, part: Part) -> list[str]:
        steps = (self._steps.by_node[node] for node in part.nodes)
        return sorted({step.op for step in steps if step.plugin_call is not None})

    def _permute(self, program: _core.AtenProgram, permutations: list[tuple[int, list[int], int]]) -> None:
        for key, order, result in permutations:
            self._steps.declare(program, [key, result])
            arguments = [("self", ("tensor", key), False), ("dims", order, False)]
            program.add_step("layout", "permute.default", arguments, [result], None, False)

    def _attribute(self, node: fx.Node) -> Any:
        return operator.attrgetter(node.target)(self._source)

    def _add_part(self, level: int, members: list[fx.Node]) -> None:
        partition, steps = self._partition, self._steps
        inside, pending = set(members), list(members)
        operands: set[fx.Node] = set()
        while pending:
            for operand in steps.by_node[pending.pop()].operands:
                owner = operand.args[0] if is_item(operand) else operand
                if owner in partition.floating and owner not in inside:
                    inside.add(owner)
                    pending.append(owner)
                elif owner not in inside:
                    operands.add(operand)
        nodes = [node for node in partition.levels if node in inside]
        ordered = [node for node in partition.levels if node in operands]
        part = Part(f"engine{len(self.parts)}", None, nodes, [node for node in ordered if node in partition.weights])

        arguments = []
        for node in ordered:
            if is_float(node):
                part.inputs.append(steps.key(node))
                options = {"dtype": torch.float64, "device": self._device}
                arguments.append(self.graph.call_function(aten.scalar_tensor.default, (self._value(node),), options))
            elif node not in partition.weights:
                key, order = self._stored(node)
                part.inputs.append(key)
                arguments.append(self._permuted(self._value(node), order))
                if key != steps.key(node):
                    part.before.append((key, inverse(order), steps.key(node)))
        for seeds in (steps.by_node[node].seeds for node in nodes):
            if seeds is not None:
                part.inputs.append(seeds)
                arguments.append(self.graph.call_function(aten.randint.default, (2**62, [1]), {"device": self._device}))
        # A size that no input has comes as that of a tensor without elements. So does the device, if there is no input.
        sizes: list[Term] = [("variable", variable) for variable in self._missing_variables(part, inside)]
        for size in sizes if sizes or arguments else [0]:
            part.inputs.append(steps.new_key("uint8", [size, 0]))
            shape, options = [evaluate(size, self._size), 0], {"dtype": torch.uint8, "device": self._device}
            arguments.append(self.graph.call_function(aten.empty.memory_format, (shape,), options))
        part.call = self.graph.create_node("call_module", part.name, (arguments,))
        self.parts[level] = part

    def _missing_variables(self, part: Part, inside: set[fx.Node]) -> list[int]:
        dimensions = [size for _, shape in self.types(part.inputs) for size in shape]
        needed = set(variables_in(dimensions))
        for variable in {variable for node in part.nodes for variable in self._steps.variables_of(node)}:
            source = self._partition.sizes.variables[variable].source
            if (source.args[0] if is_item(source) else source) not in inside:
                needed.add(variable)
        return sorted(needed - {size[1] for size in dimensions if is_variable(size)})

    def _stored(self, node: fx.Node) -> tuple[int, list[int]]:
        """The key of the tensor with its axes in the order of its storage, and that order."""
        key, order = self._steps.key(node), storage_order(node.meta["val"])
        if order == sorted(order):
            return key, order
        dtype, shape = self._steps.types[key]
        return self._steps.new_key(dtype, [shape[axis] for axis in order]), order

    def _permuted(self, value: fx.Node, order: list[int]) -> fx.Node:
        return value if order == sorted(order) else self.graph.call_method("permute", (value, order))

    def _size(self, position: int) -> Any:
        if position not in self._sizes:
            variable = self._partition.sizes.variables[position]
            source = self._value(variable.source)
            whole = variable.axis is None
            self._sizes[position] = source if whole else self.graph.call_method("size", (source, variable.axis))
        return self._sizes[position]

    def _value(self, node: fx.Node) -> Any:
        """The node's value in the new graph, which is made when it is first needed."""
        pending = [node]
        while pending:  # without recursion, since a chain of floating nodes may be long
            latest = pending[-1]
            copied = latest in self._partition.floating and latest not in self._values
            if copied and (missing := [n for n in latest.all_input_nodes if n not in self._values]):
                pending.extend(missing)
            elif pending.pop() not in self._values:
                self._values[latest] = self._make(latest)
        return self._values[node]

    def _make(self, node: fx.Node) -> Any:
        partition = self._partition
        if node.op == "get_attr":
            value = self._attribute(node)
            name = f"state{len(self.attributes)}"
            if isinstance(value, torch.Tensor):
                # A frozen weight must not change with the original, as those in the engines do not.
                value = value.detach().clone() if node in partition.weights else value.detach()
            self.attributes[name] = value
            return self.graph.create_node("get_attr", name)
        if partition.is_formula(node):
            term = partition.sizes.term(node.meta["val"])
            return evaluate(term, self._size, lambda function, a, b: self.graph.call_function(function, (a, b)))
        if partition.has_step(node) and node not in partition.floating:
            return self._output(node)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._value)
        if node.target is aten.view_as_real.default:  # a call may bring a conjugated view, which this refuses
            args = (self.graph.call_function(aten.resolve_conj.default, args),)
        # The strides that allowed a view while tracing may not be those of a call.
        viewing = node.target in (aten.view.default, aten._unsafe_view.default)
        return self.graph.call_function(aten.reshape.default if viewing else node.target, args, kwargs)

    def _output(self, node: fx.Node) -> fx.Node:
        part = self.parts[self._partition.levels[node]]
        key, order = self._stored(node)
        if key != self._steps.key(node):
            part.after.append((self._steps.key(node), order, key))
        part.outputs.append(key)
        result = self.graph.call_function(operator.getitem, (part.call, len(part.outputs) - 1))
        return self._permuted(result, inverse(order))

    def _lasting_value(self, node: fx.Node) -> Any:
        """A copy, if it lies in memory that a write changes."""
        base = node
        while is_item(base) or is_view(base):
            base = base.args[0]
        value = self._value(node)
        return self.graph.call_function(aten.clone.default, (value,)) if base in self._partition.mutated else value

    def _write(self, writes: list[fx.Node]) -> None:
        """Comes after every read. An output that views an input's new value then views the input, as in eager PyTorch.

        One that views a buffer's new value does not view the buffer, which the next call overwrites.
        """
        pairs = [(self._value(node.args[0]), self._lasting_value(node.args[1])) for node in writes]
        for node in self._partition.levels if writes else ():
            if node in self._partition.floating or is_view(node.args[0] if is_item(node) else node):
                self._values.pop(node, None)
        for node, pair in zip(writes, pairs, strict=True):
            written = self.graph.call_function(aten.copy_.default, pair)
            self._values[node] = self._values[node.args[1]] = written if node.args[0].op == "placeholder" else pair[1]
