"""What every other folder builds on: errors, spaces, and the schema of all state."""
