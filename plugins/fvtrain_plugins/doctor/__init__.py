"""`fvtrain doctor`. Each examination of the machine is an entry point in `fvtrain.doctor`."""
