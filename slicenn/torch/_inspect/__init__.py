"""Reports on a model, which change nothing."""
