"""Follows the user's loop, and turns its tensors into paged ones in place."""
