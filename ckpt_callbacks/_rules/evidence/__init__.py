"""What the rules read, as plain data."""
