"""Tensors in, totals and fingerprints out."""
