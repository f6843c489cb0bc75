"""What follows a backward pass: sums of gradients, the check of their norm, and the update."""
