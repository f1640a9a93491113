"""An implementation of the wire protocol that shares no code with the product."""
