"""A search for better settings: many short runs, whose values Optuna chooses."""
