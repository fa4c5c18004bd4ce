"""How users add to meshfold: rules for their own ops, and fused functions."""
