"""Every use of a private API or of another library's internals, and every side effect."""
