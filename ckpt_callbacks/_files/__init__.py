"""Local paths and URLs, and errors that name the file. No torch."""
