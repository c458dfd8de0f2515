"""Renders the dataflow of a program as an SVG diagram."""
