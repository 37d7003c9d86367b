"""The load client: it sends prebuilt requests on schedule, and timestamps the bytes that come back."""
