"""Generation from the weights where they lie."""
