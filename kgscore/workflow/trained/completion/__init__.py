"""Lists the likeliest missing triples of a whole graph. docs/completion.md describes the method."""
