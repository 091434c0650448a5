"""A model's token tables: the embedding matrix, the output head and the head's bias."""
