"""Measuring a model at its own job, before and after its vocabulary changes."""
