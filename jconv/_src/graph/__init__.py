"""The compiler of whole programs: capture a jaxpr, fold it, and partition it into regions."""
