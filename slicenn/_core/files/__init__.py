"""The file format, and saving and loading for any back end."""
