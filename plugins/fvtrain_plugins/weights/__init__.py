"""The one way in for weights: their files, what lies over what, and where a role starts."""
