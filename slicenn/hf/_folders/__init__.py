"""`save` and `load`: folders that hold what differs from a checkpoint."""
