"""A graph as a program of function calls, and the passes that fold its constants and fuse its nodes."""
