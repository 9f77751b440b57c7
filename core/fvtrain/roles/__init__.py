"""Roles: named models with their optimizers, sharding and activation checkpointing."""
