"""`fvtrain doctor`. Each check of the machine is an entry point in the group `fvtrain.doctor`."""
