"""Reading the user's model: its blocks, its identity, its batch and its loss."""
