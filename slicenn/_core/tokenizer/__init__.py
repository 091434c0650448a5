"""Reading and changing a tokenizer. Nothing here knows of a model."""
