"""A run as a sequence of checks, and what changed over it."""
