"""What `layer.weight` is when the weight is split."""
