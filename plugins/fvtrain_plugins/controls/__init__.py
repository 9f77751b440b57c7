"""The controls that ship: keys and other actions, and cameras."""
