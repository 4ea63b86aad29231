"""The pages between the header and the footer, each with its state and its rendering."""
