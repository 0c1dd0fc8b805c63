"""A run's metrics and events: the files that record them, and the reporters that show or copy them."""
