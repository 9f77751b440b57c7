"""The plugins that ship with fvtrain. Methods among them use only the API that outsiders have."""
