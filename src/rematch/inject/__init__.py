"""What the commands run inside the user's processes. Importing it does not import torch."""
