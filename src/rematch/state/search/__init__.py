"""Finding the places where a region keeps state."""
