"""What autograd saves for a backward, and the checkpoints that compute it again instead."""
