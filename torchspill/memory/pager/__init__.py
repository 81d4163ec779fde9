"""Keeps storages within the limits: in place, or in blocks that move between the tiers."""
