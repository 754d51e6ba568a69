"""Native games: compiling them, and stepping their worlds."""
