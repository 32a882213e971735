"""The built-in graders: text and a label in, a number out."""
