"""A whole run: its checks as they are stored, and what changed over them. No torch."""
