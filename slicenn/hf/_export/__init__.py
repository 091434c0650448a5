"""Writing a model for programs that lack slicenn, and reading what they wrote."""
