"""Geometry and naming shared by the back ends. Nothing here imports a framework."""
