"""What a manager has done, as numbers, as text and as a page."""
