"""The torch backend. Importing any module here imports torch."""
