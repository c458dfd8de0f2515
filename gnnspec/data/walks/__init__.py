"""Random walks, and the skip-gram training of embedding tables on them."""
