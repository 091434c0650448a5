"""Products and lookups that compute from the leaves where they lie."""
