"""What a run leaves on disk, how it is taken up again, and the processes that share it."""
