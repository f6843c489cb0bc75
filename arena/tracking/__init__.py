"""`Arena.track`: pin accounting for a PyTorch loop. PyTorch is imported at its first use."""
