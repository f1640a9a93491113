"""`make bench`: Hushring beside its peers and its targets. docs/performance.md describes the method."""
