"""Views of a result: terminal text, figures and HTML."""
