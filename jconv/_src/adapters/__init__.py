"""Another library's arguments, translated into jconv's."""
