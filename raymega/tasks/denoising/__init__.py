"""Span corruption for encoder-decoders: T5 and UL2."""
