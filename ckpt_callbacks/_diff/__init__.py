"""Two tensors in, figures out; and the names, patterns and categories that group them."""
