"""Reports as styled lines of text."""
