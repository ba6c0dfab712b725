"""The framework-free monitor. Adapters feed it one call per batch."""
