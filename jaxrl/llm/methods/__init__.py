"""One module or folder for each paper. None of them imports another."""
