"""From a function and its transforms to one rank's program."""
