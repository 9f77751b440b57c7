"""`fvtrain doctor`. Each examination is an entry point of the group `fvtrain.doctor`."""
