"""A model as the core sees it, and the verbs that change its regions."""
