"""The models' tensors, under the names that the user knows them by."""
