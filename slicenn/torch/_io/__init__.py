"""Saving and loading regions."""
