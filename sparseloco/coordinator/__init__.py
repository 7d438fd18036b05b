"""The daemon that admits nodes, runs rounds and signs the ledger."""
