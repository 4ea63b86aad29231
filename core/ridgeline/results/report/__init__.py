"""A study as one HTML page, with its figures and tables as files beside it."""
