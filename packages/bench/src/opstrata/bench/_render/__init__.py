"""Results for people: in the terminal, as CSV or Markdown, and as a page."""
