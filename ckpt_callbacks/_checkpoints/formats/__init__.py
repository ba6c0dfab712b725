"""A reader for each way of storing tensors, in one file or in several."""
