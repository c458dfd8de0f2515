"""Local rewrite rules. Importing a module registers its rules."""
