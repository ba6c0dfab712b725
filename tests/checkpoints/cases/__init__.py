"""Checkpoints written by the real savers, with the truth about each pair."""
