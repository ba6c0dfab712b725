"""The models' tensors: which there are, who holds them and which are watched."""
