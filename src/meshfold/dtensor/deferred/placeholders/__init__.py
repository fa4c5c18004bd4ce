"""Tensors that a model has made, and that have neither values nor a layout until a use decides on one."""
