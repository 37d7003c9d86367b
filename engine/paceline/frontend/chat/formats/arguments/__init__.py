"""The syntaxes of a call's arguments. Each is read into JSON as it arrives."""
