"""Each probe reads one kind of evidence at a check. None of them judges it."""
