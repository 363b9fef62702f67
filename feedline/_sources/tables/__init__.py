"""Tables, which are decoded a few blocks of rows at a time."""
