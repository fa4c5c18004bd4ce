"""The only package that names PyTorch's private parts or knows its versions.

Most of those names are looked up when used, so that `compat.require` can report a missing one.
"""
