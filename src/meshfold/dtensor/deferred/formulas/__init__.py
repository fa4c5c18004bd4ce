"""Large tensors that are kept as the steps that make them from small ones: masks, and attention's scores."""
