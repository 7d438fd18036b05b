"""The `sparseloco` command. Each command loads what it needs, so that the light ones start fast."""
