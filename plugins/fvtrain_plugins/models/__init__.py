"""What methods need of any model family: denoisers, experts, codecs and caches."""
