"""Everything that `bench` writes goes through here, so that no command destroys a user's file or a result."""
