"""Moving bytes, states and tensors between ranks."""
