"""Tokens: their ids in a tokenizer, and their rows in the weights that ids index."""
