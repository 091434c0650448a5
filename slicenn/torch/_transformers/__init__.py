"""What a split model needs to know of transformers and PEFT, without importing them."""
