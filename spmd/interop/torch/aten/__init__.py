"""ATen's ops in terms of ours, a file for each family. None of these imports torch."""
