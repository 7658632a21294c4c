"""Kernels for torch tensors, a file for each family. The ops themselves are declared in `rules/ops`."""
