"""What meshfold puts into the graphs of torch.compile, and mends around them."""
