"""The engines: interchangeable suppliers of the heavy parts of training."""
