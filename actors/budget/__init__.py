"""The budget supervisor, and the ledger that it keeps."""
