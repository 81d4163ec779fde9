"""Saves a model with its adapters merged in, a piece at a time."""
