"""Rules on a live run alone. Those that also judge files are one folder up."""
