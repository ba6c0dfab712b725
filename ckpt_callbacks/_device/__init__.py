"""The start-up check: what a device is, and whether bf16 pays off on it."""
