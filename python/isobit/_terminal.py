"""Text for a terminal. A name from a model must not steer it."""


def printable(text: str) -> str:
    """With Python's escapes for whatever is not printable, line breaks included."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def message(label: str, text: object) -> str:
    """Later lines are indented, so that none passes for another message."""
    first, *rest = map(printable, str(text).split("\n"))
    return "\n".join([label + first, *("  " + line for line in rest)])
