"""One transformer, on packed tokens, split over a tensor group."""
