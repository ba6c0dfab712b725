"""Reports and findings as people see them: terminal, TensorBoard and HTML."""
