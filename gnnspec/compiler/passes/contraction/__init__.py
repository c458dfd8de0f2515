"""Reorders sums of products, so that no row holds a matrix that it only contracts."""
