"""The rules of docs/guarantees.md, for every way of holding files."""
