"""Measures how often `isobit.check` is right: on honest results, and on faults that are planted."""
