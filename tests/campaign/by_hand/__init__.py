"""The campaign whose oracle knows nothing of our rules: it runs each command by hand, and compares."""
