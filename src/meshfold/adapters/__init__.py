"""The only code that knows the kernels and trainers of other libraries by name."""
