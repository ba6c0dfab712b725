"""Local paths and URLs, and errors that name the file. No torch."""

# How the folder of a run's record is named. It holds safetensors files that are no checkpoints.
RECORD_PREFIX = "param-updates-"
