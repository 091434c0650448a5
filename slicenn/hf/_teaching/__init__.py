"""`train_tokens`: teaching a frozen model to read and write new tokens."""
