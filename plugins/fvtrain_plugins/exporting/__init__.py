"""`fvtrain export`: a trained model in the forms that other programs load."""
