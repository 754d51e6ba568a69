"""Players of a two-sided game against each other: matches, and ratings from many of them."""
