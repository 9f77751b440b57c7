"""`fvtrain plan`: the real step, run on fake tensors."""
