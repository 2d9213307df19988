"""The implementation. Nothing here is public; CONTRIBUTING.md has the map."""
