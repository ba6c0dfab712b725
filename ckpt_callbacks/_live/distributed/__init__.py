"""Checks across ranks."""
