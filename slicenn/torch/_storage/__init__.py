"""How leaves hold a weight: its state, assembly, and plans on a device."""
