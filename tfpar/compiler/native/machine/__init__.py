"""Machine code, written in Python and compiled by LLVM."""
