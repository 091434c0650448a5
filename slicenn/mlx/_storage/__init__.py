"""How leaves hold a weight: the kinds of `rest`, assembly, and plans on a device."""
