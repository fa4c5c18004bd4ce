"""From an op's rule and its operands' layouts to a plan."""
