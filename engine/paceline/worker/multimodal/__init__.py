"""Runs the encoders of images and audio."""
