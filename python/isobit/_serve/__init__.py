"""The server behind `isobit serve` and `isobit.ray`. See docs/serving.md."""
