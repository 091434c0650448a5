"""What slicenn reads from a transformers model: its tables, configs, adapters and outputs."""
