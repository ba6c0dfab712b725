"""What happens at every step. Nothing here waits for the device between checks."""
