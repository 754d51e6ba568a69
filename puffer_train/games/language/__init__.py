"""What a game in Python is written with. All of it runs uncompiled, and defines the meaning."""
