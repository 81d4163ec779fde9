"""Records each pass, and plans the transfers of the next."""
