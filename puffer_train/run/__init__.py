"""What `Trainer` is made of: setting a run up, pacing, recording, stopping and resuming it."""
