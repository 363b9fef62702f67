"""The loader that users create, and the parts that every loader shares."""
