"""Results as terminal text, HTML, Markdown, CSV and JUnit XML."""
