"""The daemon that trains: a client and a trainer."""
