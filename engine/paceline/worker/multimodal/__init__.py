"""Runs the encoders of images, video and audio, and an encoder-decoder model's of text."""
