"""Code generators, one package for each output format."""
