"""Freezing, optimizer groups and the flow of gradients."""
