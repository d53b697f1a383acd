"""Trees over class names, from WordNet."""
