"""`fvtrain import`: other trainers' launch scripts and configs, as recipes."""
