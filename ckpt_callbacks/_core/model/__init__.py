"""What names and shapes say about a model. No other part matches names for their meaning."""
