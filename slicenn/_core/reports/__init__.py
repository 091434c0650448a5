"""Summaries, snapshots and pictures."""
