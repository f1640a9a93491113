"""`make bench`: Hushring beside its peers and its targets. docs/guide/measuring.md describes the method."""
