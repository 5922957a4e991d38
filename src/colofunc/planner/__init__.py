"""Plans without a cluster: what a step will do, how long it will take, and which transforms to choose."""
