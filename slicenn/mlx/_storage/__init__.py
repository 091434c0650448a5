"""How leaves hold a weight: cut into blocks or overlaid, and how they are assembled again."""
