"""Programs that load the plugin or the library, and make the calls that a test sends them. See node.py."""
