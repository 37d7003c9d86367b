"""Images, video and audio, from a request to an encoder's inputs."""
