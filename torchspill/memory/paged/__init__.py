"""The paged tensor, and how each op on it is run."""
