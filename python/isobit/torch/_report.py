"""Says what runs where."""

import collections

from torch import fx

from isobit.torch._partition import Partition, Reason


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "overloadpacket", getattr(node.target, "__name__", node.target)))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def fallbacks(partition: Partition) -> str:
    """By reason, with the operators that cause a cut first."""
    by_reason: dict[Reason, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for node, reason in partition.fallbacks().items():
        by_reason[reason][_name(node)] += 1
    return "; ".join(
        f"{', '.join(f'{name} x{count}' for name, count in names.items())} ({reason.text})"
        for reason, names in sorted(by_reason.items(), key=lambda entry: entry[0].setting == "min_block_size")
    )


def is_surprising(partition: Partition) -> bool:
    """Whether something runs in PyTorch that the user's own settings do not explain."""
    return any(reason.setting is None for reason in partition.fallbacks().values())


def summary(partition: Partition) -> str:
    parts = partition.parts().values()
    compiled, left = sum(map(len, parts)), len(partition.fallbacks())
    text = f"isobit runs {compiled} of {_count(compiled + left, 'operator')} in {_count(len(parts), 'engine')}."
    return f"{text} PyTorch runs {fallbacks(partition)}." if left else text


def details(partition: Partition) -> str:
    """One line for each engine and for each node in PyTorch, in the order in which they run."""
    lines = []
    for number, (level, part) in enumerate(partition.parts().items()):
        operators = ", ".join(f"{name} x{count}" for name, count in collections.Counter(map(_name, part)).items())
        lines.append((level, f"  engine {number}: {operators}"))
    for node, reason in partition.fallbacks().items():
        path = next(reversed(node.meta.get("nn_module_stack", {}).values()), [""])[0]
        place = f" in {path}" if path else ""
        lines.append((partition.levels[node], f"  PyTorch: {node.target} '{node.name}'{place}: {reason.text}"))
    return "\n".join([summary(partition), *(line for _, line in sorted(lines, key=lambda entry: entry[0]))])
