"""From a checkpoint to the weights of one rank."""
