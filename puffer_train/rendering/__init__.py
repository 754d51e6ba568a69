"""Pictures: a game's shapes painted as frames, and the places where any frames can be shown."""
